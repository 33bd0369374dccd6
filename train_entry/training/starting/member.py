"""A supervised worker's life. It loads once, and then trains in each group that its supervisor assigns it to."""

import contextlib
import gc

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.context import Context
from train_entry.distributed.determinism import compute_settings
from train_entry.distributed.devices import is_out_of_memory
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost, Stopped, Superseded
from train_entry.runs.groups import NO_POSITION
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.pinning import with_stored_settings
from train_entry.supervision.control import Place, Storing
from train_entry.tasks.registry import task_of
from train_entry.tasks.splits import training_splits
from train_entry.training.loop import TrainingLoop
from train_entry.training.starting.join import join
from train_entry.training.starting.load import Loaded, context_for, load
from train_entry.training.starting.precision import agree_on_precision
from train_entry.training.starting.replica import Replica, prepare
from train_entry.training.starting.session import MemberSession, keeping_first_error


def train_as_member(experiment: Experiment, session: MemberSession) -> Outcome:
    """Trains until this worker is to exit. Only rank 0 returns a success, once it has finished the run."""
    experiment = with_stored_settings(experiment, session.record.revisions, session.record.build)
    context = context_for(experiment, session)
    with compute_settings(experiment.train, context.device):
        member = _Member(_load(experiment, context), session)
        try:
            return member.run()
        except BaseException as error:
            with keeping_first_error():
                member.close()
            if is_out_of_memory(error) and member.keeps_activations:  # as a crash, after which it keeps none
                raise MemoryError("Kept activations did not fit. Set train.gradient_checkpointing: all.") from error
            raise


def _load(experiment: Experiment, context: Context) -> Loaded:
    task = task_of(experiment)
    return load(experiment, task, training_splits(task), context)


class _Member:
    def __init__(self, loaded: Loaded, session: MemberSession) -> None:
        self._experiment, self._context = loaded.experiment, loaded.context
        self._loaded: Loaded | None = loaded
        self._session = session
        self._has_agreed = self._has_tried_to_prepare = False
        self._is_newcomer, self._failed_joins = session.job_has_trained, 0
        self._last_shared: Storing | None = None
        # Once the job has trained, its cache holds what the first group computed together.
        self._replica = prepare(loaded, Ranks(), session) if self._is_newcomer else None

    @property
    def keeps_activations(self) -> bool:
        """Whether layers that could be recomputed use spare memory instead."""
        recomputation = self._loaded and self._loaded.task.adaptations.recomputation
        return bool(recomputation and recomputation.room)

    def run(self) -> Outcome:
        session, outcome = self._session, Outcome.of_error(Stopped())
        while place := session.next_place(self._position(), self._while_idle):
            try:
                if success := self._train_in_group(place):
                    return success
            except Stopped:
                pass
            except (PeerLost, Superseded) as error:
                outcome = Outcome.of_error(error)
                session.break_group(error)
                if isinstance(error, PeerLost):
                    self._count_failed_join(error)
        with contextlib.suppress(Superseded):
            self._save_last_state()  # first, since a tracker may take much of the grace period to close
        self.close()
        return outcome

    def close(self) -> None:
        """Stores what is still queued, unless another process leads by now."""
        if self._replica:
            with contextlib.closing(self._replica.trackers), contextlib.suppress(Superseded):
                self._replica.output.uploader.flush()

    def _save_last_state(self) -> None:
        """Stores a checkpoint before the exit, if this rank writes and its state is whole and not stored yet."""
        replica = self._replica
        if not (replica and replica.state and replica.output.uploader.queue):
            return
        replica.output.uploader.flush()  # what is queued may be this very checkpoint
        is_new = self._position() > self._session.heartbeat.stats.saved_position
        if is_new and not replica.output.best_model.lacks_files:
            replica.trackers.send()
            replica.output.checkpointer.save(replica.state.progress.step, replica.state.to_stored())

    def _count_failed_join(self, error: PeerLost) -> None:
        """Raises if each group that this newcomer joins breaks, as with a faulty network, before the job gives up."""
        cluster, session = self._experiment.cluster_config, self._session
        if cluster.is_elastic and self._is_newcomer and not session.heartbeat.stats.steps_made:
            self._failed_joins += 1
            if self._failed_joins >= max(1, cluster.max_failures - 1):
                raise ConnectionError(f"{self._failed_joins} groups in a row broke as this node joined them: {error}")

    def _train_in_group(self, place: Place) -> Outcome | None:
        """Trains until the group ends. Returns the run's outcome if this process has finished it."""
        ranks = self._session.connect(place, self._context.device)
        self._take_precision_of(ranks)
        loop = join(self._prepared(ranks), ranks, self._session)
        with contextlib.closing(loop.loader):
            try:
                while place.trains and not loop.finished:
                    loop.train_to_next_validation()
            except Stopped:
                _store_if_only_copy(loop, ranks)
                raise
        _store_if_only_copy(loop, ranks)
        if loop.finished and ranks.is_main:
            return self._finish(loop)
        loop.checkpoint()
        return None

    def _position(self) -> int:
        """Returns the position that this node could go on from alone. That is NO_POSITION under `shard: all`."""
        replica = self._replica
        return replica.position if replica and replica.module.strategy.survives_loss_of_peer else NO_POSITION

    def _take_precision_of(self, ranks: Ranks) -> None:
        """Agrees on the precision with the group. A process that has loaded for another drops its model."""
        precision = agree_on_precision(self._experiment, ranks, self._context, self._has_agreed)
        self._has_agreed = True
        if precision != self._context.precision:
            log.info("The run's precision is %s, so the model is loaded again.", precision)
            self.close()
            self._context = context_for(self._experiment, self._session, precision)
            self._loaded = self._replica = None
            gc.collect()  # two models may not fit on the device

    def _prepared(self, ranks: Ranks) -> Replica:
        """Returns the replica. Its work on the data is shared out only if no rank has begun that work before."""
        self._loaded = self._loaded or _load(self._experiment, self._context)
        can_share = not any(ranks.all_gather_values(self._has_tried_to_prepare or self._replica is not None))
        if self._replica is None:
            self._has_tried_to_prepare = True
            self._replica = prepare(self._loaded, ranks if can_share else Ranks(), self._session)
        return self._replica

    def _finish(self, loop: TrainingLoop) -> Outcome:
        loop.store_results()
        loop.trackers.close()
        loop.logger.log_end()
        return Outcome.success(loop.state.selection.ended_early)

    def _while_idle(self) -> None:
        """Raises the error of an upload, and takes part in a checkpoint that the leader stores of this very state."""
        if replica := self._replica:
            replica.output.uploader.raise_if_failed()
            storing = self._session.storing
            if replica.state and storing and storing != self._last_shared and storing.position == replica.position:
                self._last_shared = storing
                replica.output.checkpointer.store_share(storing.attempt_id, replica.state.progress.step)


def _store_if_only_copy(loop: TrainingLoop, ranks: Ranks) -> None:
    """Stores a checkpoint with all ranks if they share one copy of the model, which ends with the group."""
    if not loop.module.strategy.survives_loss_of_peer:
        loop.checkpoint()
        loop.output.uploader.flush()
        ranks.barrier()
