"""The training loop: plan, prepare, count, forward, backward, step, report."""

import functools
import time
from collections.abc import Callable, Mapping

from train_entry.errors import TrainingError
from train_entry.gc_settings import release_freed_memory
from train_entry.optim.schedules import LearningRate
from train_entry.training.coordinator import Coordinator
from train_entry.training.evaluation.validation import RestorePoint
from train_entry.training.loader import Loader
from train_entry.training.losses import NotFinite
from train_entry.training.metrics_logger import MetricsLogger
from train_entry.training.progress import LoopState
from train_entry.training.starting.activation_room import give_room
from train_entry.training.starting.replica import Replica
from train_entry.training.starting.session import Session


class TrainingLoop:
    """Trains a replica from wherever `state` says that the run is, for as long as its group of ranks lasts."""

    def __init__(self, replica: Replica, state: LoopState, learning_rate: LearningRate, session: Session) -> None:
        """Tells the supervisor that training begins, and deals out the micro-batches. This is a collective."""
        loaded, plan, micro_batches = replica.loaded, replica.plan, state.progress.micro_batches
        self.state = state
        self.learning_rate = learning_rate
        self.total_steps = replica.total_steps
        self.validate_every = loaded.experiment.validation.every_steps or plan.steps_per_epoch
        self.checkpoint_every = loaded.experiment.checkpoint.every_steps
        self.module = replica.module
        self.validator = replica.validator
        self.output = replica.output
        self.trackers = replica.trackers
        self.coordinator = Coordinator(loaded.context.ranks, self.module.loss_terms, session, self.output)
        self.logger = MetricsLogger(replica, state, session.heartbeat)
        self.logger.log_start(session.group)
        own = self.module.track_gradients(micro_batches)
        self.loader = Loader(loaded.task, replica.train_data, plan, micro_batches, own)
        self.give_room = functools.partial(give_room, replica, micro_batches, session)
        self.on_step: Callable[[int, Mapping[str, float]], None] = lambda step, losses: None
        self.on_validation: Callable[[], bool] = lambda: False
        """Returns whether to end the run."""

    @property
    def finished(self) -> bool:
        progress = self.state.progress
        is_at_end = progress.step >= self.total_steps and not progress.validation_due
        return is_at_end or bool(self.state.selection.ended_early)

    def train_to_next_validation(self) -> None:
        try:
            while not self.state.progress.validation_due:
                self.train_step()
            self.validate()
        except NotFinite:
            self.logger.log_divergence()
            raise

    def train_step(self) -> None:
        progress, started = self.state.progress, time.perf_counter()
        batch = self.loader.load(progress.step)
        batch = self.module.prepare(batch, progress.step)
        totals = self.coordinator.begin_step(batch)
        if totals.checkpoint_due:
            self.checkpoint()

        lr = self.learning_rate.at(progress.step, self.state.selection.reductions)
        result = self.module.train_step(batch, totals.counts, progress.step, progress.step / self.total_steps, lr)

        progress.after_step(result.losses["loss"], totals.examples, totals.tokens)
        self.state.group = self.module.group
        progress.validation_due = progress.step % self.validate_every == 0 or progress.step == self.total_steps
        self.logger.log_step(result, totals, time.perf_counter() - started, self.loader.wait_seconds)
        self.give_room()
        self.on_step(progress.step, result.losses)
        if not progress.validation_due:
            self._checkpoint_if_scheduled()

    def validate(self) -> None:
        """Validates and keeps the best model. An error in that leaves a checkpoint of this step."""
        progress, selection, started = self.state.progress, self.state.selection, time.perf_counter()
        before = RestorePoint(self.state, self.output, self.coordinator)
        metrics: dict[str, float] = {}
        keep_model = progress.step >= self.total_steps  # without validation data, the last model is the best
        if self.validator:
            release_freed_memory()  # its large tensors would not fit the holes that the steps have left
            with before.saved_on_error():
                metrics = self.validator.scores(progress.step)
            with before.saved_on_error():
                examples = self.validator.examples()
            config = self.validator.config
            is_best = selection.observe(
                config, self.learning_rate, progress.step, metrics[config.metric], metrics["loss"]
            )
            self.logger.log_validation(metrics, is_best, examples, time.perf_counter() - started)
            keep_model = is_best or selection.best is None  # the metric may have been undefined so far
        progress.after_validation(metrics)
        self.state.group = self.module.group
        if keep_model:
            with before.saved_on_error():
                self.output.best_model.save(progress.step, metrics)

        after = RestorePoint(self.state, self.output, self.coordinator)
        with after.saved_alone_on_error(holds_all_weights=self.module.strategy.shards.world_size == 1):
            wishes_to_end = self.on_validation()
        if self.coordinator.any(wishes_to_end) and not self.finished:
            selection.ended_early = "a callback ended the run"
            if not self.validator:
                self.output.best_model.save(progress.step, metrics)
        self._checkpoint_if_scheduled()

    def checkpoint(self) -> None:
        """Saves a checkpoint, unless nothing has happened since the last."""
        if self.state.position_and_end != self.state.saved_position:
            self.trackers.send()
            if self.finished:  # the snapshot takes the place of the steps' tensors
                release_freed_memory()
            self.output.checkpointer.save(self.state.progress.step, self.state.to_stored())
            self.state.saved_position = self.state.position_and_end

    def store_results(self) -> None:
        """Stores the last checkpoint, and raises unless the run has a best model with all its files."""
        self.checkpoint()
        self.output.uploader.flush()
        self.output.best_model.check_is_stored()
        if self.validator and self.state.selection.best is None:
            raise TrainingError(
                f"validation.metric: {self.validator.config.metric} was not finite at any validation, so there is no "
                f"best model; model/ has the weights of step {self.state.progress.step}. "
                "Check for constant targets or predictions, or choose another metric."
            )

    def _checkpoint_if_scheduled(self) -> None:
        if self.checkpoint_every and self.state.progress.step % self.checkpoint_every == 0:
            self.checkpoint()
