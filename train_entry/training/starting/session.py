"""What a training process knows of its attempt. A supervised worker's session is in `member_session.py`."""

import contextlib
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from pathlib import Path

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PodtrainError, Superseded, whole_text
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import admit, check_can_resume
from train_entry.runs.starting.restarts import restarting
from train_entry.runs.status import Status
from train_entry.storage.scratch import scratch_folder
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.reporting.stats import Heartbeat, StatusUpdater, WorkerStats


@contextlib.contextmanager
def keeping_first_error() -> Iterator[None]:
    """Wraps the clean-up after an error. If that fails too, it only warns, since the first error says more."""
    try:
        yield
    except Exception as failure:
        log.warning("Cleaning up failed too: %s", whole_text(failure))


class Session(ABC):
    """What a process knows of its attempt, and how it learns that it should stop."""

    attempt_id: str
    record: RunRecord
    scratch: Path
    """A local folder that is removed when the attempt ends."""
    input_stamps: Mapping[str, list[str]]
    """The inputs' stamps from before they were first read."""
    group = 0
    """The number of the process group. Only in a job of several pods is there more than one."""
    outlives_group = False
    """Whether this process goes on in another group when its own has ended."""

    def __init__(self, ranks: Ranks, heartbeat: Heartbeat, planned_processes: int) -> None:
        self.ranks = ranks
        self.heartbeat = heartbeat
        self.planned_processes = planned_processes

    @property
    def node(self) -> Ranks:
        """This process's place among those of its node. It cannot be used for a collective."""
        return Ranks(self.ranks.local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", self.planned_processes)))

    @abstractmethod
    def should_stop(self) -> bool:
        """Returns whether this process was asked to stop. A supervisor takes each call as a sign of progress."""

    def should_pause(self) -> bool:
        """Returns whether the group should end before its next step, to take in a newcomer."""
        return False


class StandaloneSession(Session):
    """The session of a `Trainer` in a user's program, where rank 0 holds the claim itself."""

    def __init__(
        self, ranks: Ranks, experiment: Experiment, input_stamps: Mapping[str, list[str]], overwrite: bool = False
    ) -> None:
        super().__init__(ranks, Heartbeat(WorkerStats(rank=ranks.rank, pid=os.getpid())), ranks.world_size)
        self.input_stamps = input_stamps
        self.stop_requested = False
        self._claim: Claim | None = None
        self._resources = contextlib.ExitStack()
        try:
            self.attempt_id, record = ranks.run_on_main(lambda: self._open(experiment, overwrite))
            self.record = RunRecord.model_validate_json(record)
            self.scratch = self._resources.enter_context(scratch_folder())
        except BaseException as error:
            with keeping_first_error():
                self.close(Outcome.of_error(error))
            raise

    def should_stop(self) -> bool:
        if self._claim and self._claim.lost:
            raise self._claim.lost
        return self.stop_requested

    def close(self, outcome: Outcome) -> None:
        """Stores the run's final status, and gives up the claim."""
        with self._resources:
            try:
                if self._claim:
                    self._claim.release(outcome)
            except PodtrainError as failure:
                if outcome.ending == "succeeded" and not isinstance(failure, Superseded):
                    raise

    def _status(self) -> Status | None:
        return self._claim.status if self._claim else None

    def _open(self, experiment: Experiment, overwrite: bool) -> tuple[str, str]:
        """Claims the run. Returns the attempt's id, and the run's record as JSON."""
        owner, stats, folder = Owner.this_process(), self.heartbeat.stats, RunFolder(experiment.output)
        admission = admit(experiment, owner, overwrite)
        if admission.finished:  # a Trainer still loads the last weights
            check_can_resume(folder)
        if port := experiment.logging.prometheus_port:
            exporter = self._resources.enter_context(contextlib.closing(Exporter(experiment.name, port)))
            exporter.watch(lambda: [stats], self._status)
        self._resources.enter_context(restarting(folder, owner, overwrite))
        self._claim = Claim(experiment, owner, refresh_status=StatusUpdater(1, lambda: [stats]))
        record = self._claim.folder.write_record(admission.record, experiment.to_yaml())
        return self._claim.attempt.id, record.model_dump_json()
