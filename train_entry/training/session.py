"""What stands between the loop and whoever started it: a supervisor, or a Python program."""

import contextlib
import os
import time
from collections.abc import Iterator, Mapping
from pathlib import Path

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import PodtrainError, Stopped, Superseded, whole_text
from train_entry.runs.admission import admit, check_can_resume
from train_entry.runs.attempts import Outcome, Owner
from train_entry.runs.claim import Claim
from train_entry.runs.folder import RunFolder
from train_entry.scratch import scratch_folder
from train_entry.supervision.control import WorkerChannel
from train_entry.supervision.exporter import Exporter
from train_entry.supervision.vitals import Vitals
from train_entry.training.ranks import Ranks


@contextlib.contextmanager
def keeping_first_error() -> Iterator[None]:
    """Wraps the clean-up after an error. If that fails too, it only warns, since the first error says more."""
    try:
        yield
    except Exception as failure:
        log.warning("Cleaning up failed too: %s", whole_text(failure))


class Session:
    attempt_id: str
    revisions: Mapping[str, str]
    scratch: Path
    input_stamps: Mapping[str, list[str]]
    """On the main process, the inputs' stamps from before they were first read."""

    def __init__(self, ranks: Ranks) -> None:
        self.ranks = ranks
        self.vitals = Vitals(rank=ranks.rank, pid=os.getpid())
        self.stop_requested = False

    def publish(self) -> None:
        self.vitals.beat = time.monotonic()

    def should_stop(self) -> bool:
        self.publish()
        return self.stop_requested

    def close(self, error: BaseException | None, reason: str | None) -> None:
        """Training is over, by `error` or, without one, for good."""


class SupervisedSession(Session):
    """The supervisor holds the claim, and reads this process's numbers through the channel."""

    def __init__(self, ranks: Ranks, channel: WorkerChannel) -> None:
        super().__init__(ranks)
        self.channel = channel
        self.attempt_id, self.revisions = channel.orders.attempt_id, channel.orders.revisions
        self.scratch, self.input_stamps = channel.folder, channel.orders.input_stamps
        self.ended_early: str | None = None

    def publish(self) -> None:
        super().publish()
        self.channel.write_vitals(self.vitals)

    def should_stop(self) -> bool:
        return super().should_stop() or self.channel.stop_requested()

    def close(self, error: BaseException | None, reason: str | None) -> None:
        self.ended_early = reason


class StandaloneSession(Session):
    """The main process holds the claim itself."""

    def __init__(self, ranks: Ranks, experiment: Experiment, input_stamps: Mapping[str, list[str]]) -> None:
        super().__init__(ranks)
        self.input_stamps = input_stamps
        self._claim: Claim | None = None
        self._resources = contextlib.ExitStack()
        try:
            self.attempt_id, self.revisions = ranks.on_main(lambda: self._open(experiment))
            self.scratch = self._resources.enter_context(scratch_folder())
        except BaseException as error:
            with keeping_first_error():
                self.close(error, None)
            raise

    def _open(self, experiment: Experiment) -> tuple[str, Mapping[str, str]]:
        owner = Owner.this_process()
        admission = admit(experiment, owner)
        if admission.finished:  # a Trainer still loads the last weights
            check_can_resume(RunFolder(experiment.output))
        record = admission.record
        if port := experiment.logging.prometheus_port:
            self._resources.callback(Exporter(experiment.name, port, lambda: [self.vitals]).close)
        self._claim = Claim(experiment, owner)
        self._claim.refine = self.vitals.in_status
        self._claim.folder.write_record(record, experiment.to_yaml())
        return self._claim.attempt.id, record.revisions

    def should_stop(self) -> bool:
        if self._claim and self._claim.lost:
            raise self._claim.lost
        return super().should_stop()

    def close(self, error: BaseException | None, reason: str | None) -> None:
        with self._resources:
            self._release_claim(error, reason)

    def _release_claim(self, error: BaseException | None, reason: str | None) -> None:
        if self._claim is None:
            return
        if error is None:
            outcome = Outcome(ending="succeeded", reason=reason, exit_code=0)
        elif isinstance(error, Stopped | KeyboardInterrupt):
            outcome = Outcome(ending="evicted", reason="stopped on request", exit_code=Stopped.exit_code)
        else:
            text = str(error) if isinstance(error, PodtrainError) else f"{type(error).__name__}: {whole_text(error)}"
            outcome = Outcome(ending="fatal", reason=text, exit_code=getattr(error, "exit_code", 1))
        try:
            self._claim.release(outcome)
        except PodtrainError as failure:
            if error is None and not isinstance(failure, Superseded):
                raise
