"""A training process's tie to its attempt, whether a supervisor or a Python program started it."""

import contextlib
import os
import threading
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PodtrainError, Superseded, whole_text
from train_entry.runs.attempts import Owner
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import admit, check_can_resume
from train_entry.runs.starting.restarts import restarting
from train_entry.runs.status import Status
from train_entry.storage.scratch import scratch_folder
from train_entry.supervision.control import WorkerChannel
from train_entry.supervision.reporting.exporter import Exporter
from train_entry.supervision.reporting.stats import Heartbeat, StatusUpdater, WorkerStats

_ASSIGNMENT_SECONDS = 0.1


@contextlib.contextmanager
def keeping_first_error() -> Iterator[None]:
    """Wraps the clean-up after an error. If that fails too, it only warns, since the first error says more."""
    try:
        yield
    except Exception as failure:
        log.warning("Cleaning up failed too: %s", whole_text(failure))


class Session:
    """What a process knows of its attempt, and how it learns that it should stop."""

    attempt_id: str
    revisions: Mapping[str, str]
    """The commit of each hub model."""
    build: BuildSettings
    scratch: Path
    """A local folder that is removed when the attempt ends."""
    input_stamps: Mapping[str, list[str]]
    """The inputs' stamps from before they were first read."""
    group = 0
    """The number of the process group. Only in a job of several pods is there more than one."""
    outlives_group = False
    """Whether this process goes on in another group when its own has ended."""

    def __init__(self, ranks: Ranks, heartbeat: Heartbeat) -> None:
        self.ranks = ranks
        self.heartbeat = heartbeat
        self.planned_processes = ranks.world_size
        self._stop_requested = False

    @property
    def node(self) -> Ranks:
        """This process's place among those of its node. It serves for no collective."""
        return Ranks(self.ranks.local_rank, int(os.environ.get("LOCAL_WORLD_SIZE", self.planned_processes)))

    def request_stop(self) -> None:
        self._stop_requested = True

    def should_stop(self) -> bool:
        """Returns whether this process was asked to stop. A call also counts as a sign of progress."""
        self.heartbeat.publish()
        return self._stop_requested

    def should_pause(self) -> bool:
        """Returns whether the group should end before its next step, to take in a newcomer."""
        return False

    def close(self, outcome: Outcome) -> None:
        """Ends this process's part in the attempt."""


class SupervisedSession(Session):
    """The session of a worker. Its supervisor holds the claim, and reads its numbers through the channel."""

    def __init__(self, ranks: Ranks, channel: WorkerChannel) -> None:
        super().__init__(ranks, Heartbeat(channel.stats, channel.write_stats))
        config = channel.config
        self.attempt_id, self.revisions = config.attempt_id, config.revisions
        self.build, self.scratch, self.input_stamps = config.build, channel.folder, config.input_stamps
        self.outcome: Outcome | None = None
        self.planned_processes, self._is_idle = config.processes, False
        self._channel = channel
        threading.Thread(target=self._watch_assignment, name="podtrain-assignment", daemon=True).start()

    def should_stop(self) -> bool:
        return super().should_stop() or self._channel.stop_requested()

    def close(self, outcome: Outcome) -> None:
        self.outcome = outcome

    def _is_called_off(self) -> bool:
        return self._channel.assignment().last_group_aborted >= self.group

    def _abort_if_ordered(self) -> None:
        if self._is_called_off():
            self.ranks.abort()

    def _watch_assignment(self) -> None:
        """Frees the loop from a collective with a lost peer, and keeps a wait for peers from counting as a hang."""
        while True:
            time.sleep(_ASSIGNMENT_SECONDS)
            self._abort_if_ordered()
            if self.ranks.is_waiting or self._is_idle:
                self.heartbeat.publish()


class StandaloneSession(Session):
    """The session of a `Trainer` in a user's program, where rank 0 holds the claim itself."""

    def __init__(
        self, ranks: Ranks, experiment: Experiment, input_stamps: Mapping[str, list[str]], overwrite: bool = False
    ) -> None:
        super().__init__(ranks, Heartbeat(WorkerStats(rank=ranks.rank, pid=os.getpid())))
        self.input_stamps = input_stamps
        self._claim: Claim | None = None
        self._resources = contextlib.ExitStack()
        try:
            self.attempt_id, stored = ranks.run_on_main(lambda: self._open(experiment, overwrite))
            record = RunRecord.model_validate_json(stored)
            self.revisions, self.build = record.revisions, record.build
            self.scratch = self._resources.enter_context(scratch_folder())
        except BaseException as error:
            with keeping_first_error():
                self.close(Outcome.of_error(error))
            raise

    def should_stop(self) -> bool:
        if self._claim and self._claim.lost:
            raise self._claim.lost
        return super().should_stop()

    def close(self, outcome: Outcome) -> None:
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
