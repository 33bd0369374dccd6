"""The attempts of a run that has one node. Each start of its workers is an attempt, with a claim of its own."""

import time
from collections.abc import Callable

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, Superseded
from train_entry.runs.attempts import Owner, Start
from train_entry.runs.claim import Claim, experiment_digest
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.starting.admission import Admission, admit_as_requested, check_process_count
from train_entry.storage import retry_policy
from train_entry.supervision.decisions import KILLED, REPLACED, FailureCount, count_failures
from train_entry.supervision.reporting.stats import StatusUpdater, WorkerStats
from train_entry.supervision.signals import Signals


class SingleNode:
    """Admits the experiment, counts the failures, and holds the claim on the run."""

    def __init__(
        self,
        experiment: Experiment,
        processes: int,
        owner: Owner,
        signals: Signals,
        admission: Admission | None = None,
        stats: Callable[[], list[WorkerStats]] = list,
    ) -> None:
        """`admission` is the launcher's check, which spares the first attempt its own."""
        self.folder = RunFolder(experiment.output)
        self.input_stamps: dict[str, list[str]] = {}
        """The inputs' stamps from before their digests were taken."""
        self.claim: Claim | None = None
        self._experiment = experiment
        self._processes = processes
        self._owner = owner
        self._signals = signals
        self._admission = admission
        self._stats = stats
        self._attempts = self.folder.attempts
        self._start = Start(born=time.time())
        self._awaiting_outcome: str | None = None

    def next_attempt(self) -> str | Outcome:
        """Opens the next attempt and returns its id, or returns how this node exits if there is none."""
        with self._signals.interruptible():
            count = self.count_failures()
        # A problem is raised only once an attempt is open, because that is where `status` reads of it.
        problem = self._check_failure_limit(count)
        try:
            admission = self._admit()
        except Refused:
            raise
        except InputError as error:
            problem = error

        # No signal cuts the rest short, since an attempt that is left half open would count as a crash.
        attempt_id = self._open_attempt(count.failures)
        if problem:
            raise problem
        if not self._signals.received:
            retry_policy.ride_out_outages()
        if admission.finished:
            self.folder.models.repair(self.folder.models.current())
            return Outcome.success("the run had finished already")
        self.input_stamps = admission.stamps
        self.folder.write_record(admission.record, self._experiment.to_yaml())
        self._attempts.record_start(attempt_id, 0, self._start)
        return attempt_id

    def count_failures(self) -> FailureCount:
        """Counts the failures in a row. Raises `Superseded` if a younger pod has taken this one's place."""
        last = self._attempts.newest()
        if last is None or not last.owner.same_as(self._owner):
            return FailureCount()
        started, ended = self._attempts.nodes(last.id)
        if 0 in started and not (self.claim and self.claim.attempt.id == last.id):
            if self._attempts.read_start(last.id, 0).born > self._start.born:
                raise Superseded(REPLACED)
            if 0 not in ended:  # it was killed outright, and could record nothing
                self._attempts.record_outcome(last.id, 0, Outcome(ending="crashed", reason=f"node 0 was {KILLED}"))
        if last.experiment != experiment_digest(self._experiment) or last.status.state in ("succeeded", "failed"):
            return FailureCount()
        saved_step = self.folder.checkpoints.to_resume().newest_step()
        return count_failures(last, self._attempts.outcomes(last.id).values(), saved_step)

    def end_attempt(self, outcome: Outcome) -> None:
        """Records how the attempt ended, when another is to follow."""
        self._record(outcome)
        if self.claim:
            self.claim.update("pending", f"restarting: {outcome.reason}")

    def leave(self, outcome: Outcome) -> None:
        """Records how this node exits."""
        if self.claim and outcome.ending == "fatal":
            self._awaiting_outcome = self.claim.attempt.id
        self._record(outcome)
        if self.claim:
            self.claim.release(outcome)

    def _record(self, outcome: Outcome) -> None:
        if self._awaiting_outcome:
            attempt_id, self._awaiting_outcome = self._awaiting_outcome, None
            self._attempts.record_outcome(attempt_id, 0, outcome)

    def _check_failure_limit(self, count: FailureCount) -> PodtrainError | None:
        """Returns the error to give up with, if any. It is raised at once if this pod's own attempt can carry it."""
        limit = self._experiment.cluster_config.max_failures
        if count.failures < limit:
            if count.reason:
                log.info("Starting again (%s). Failures in a row: %d of %d.", count.reason, count.failures, limit)
            return None
        error = PodtrainError(f"Gave up after {limit} attempts in a row failed. The last: {count.reason}")
        if self.claim:
            raise error
        return error

    def _admit(self) -> Admission:
        check_process_count(self._experiment, self._processes)
        # Only the first attempt may trust the launcher's check, since a file can change between attempts.
        with self._signals.interruptible():
            admission, self._admission = self._admission or admit_as_requested(self._experiment, self._owner), None
        return admission

    def _open_attempt(self, failures: int) -> str:
        if self.claim:
            self.claim.abandon()
            self._attempts.check_current(self.claim.attempt.id)  # this pod may have been frozen, and replaced
        self.claim = Claim(self._experiment, self._owner, 1, failures, StatusUpdater(1, self._stats))
        self._awaiting_outcome = self.claim.attempt.id
        return self.claim.attempt.id
