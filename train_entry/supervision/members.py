"""How the supervisors of a job meet, through the run folder. Node 0 opens each attempt, and the others join it."""

import time
from collections.abc import Callable

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, Superseded, listed
from train_entry.runs.admission import Admission, admit, check_process_count
from train_entry.runs.attempts import CLAIM_SECONDS, Attempt, Owner, Start
from train_entry.runs.claim import Claim, experiment_digest
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import Status
from train_entry.storage import retry_policy
from train_entry.supervision.decisions import KILLED, FailureCount, count_failures
from train_entry.supervision.peer_watcher import REPLACED
from train_entry.supervision.signals import Signals
from train_entry.supervision.torchrun import Topology

POLL_SECONDS = 0.5
_QUIET_SECONDS = 3


class Member:
    """One node's part in the attempts of its job."""

    def __init__(self, experiment: Experiment, topology: Topology, owner: Owner, signals: Signals) -> None:
        self.folder = RunFolder(experiment.output)
        self.input_stamps: dict[str, list[str]] = {}
        """On node 0, the inputs' stamps from before their digests were taken."""
        self.restarts: int | None = None
        """On node 0, the number of attempts before this one."""
        self._experiment = experiment
        self._topology = topology
        self._owner = owner
        self._signals = signals
        self._attempts = self.folder.attempts
        self._digest = experiment_digest(experiment)
        self._start = Start(born=time.time())
        self._joined: str | None = None
        self._awaiting_outcome: str | None = None

    def next_attempt(self) -> str | Outcome:
        """Enters the next attempt and returns its id, or returns how this node exits if there is none."""
        raise NotImplementedError

    def wait_for_all_nodes(self, attempt_id: str) -> bool:
        """Waits until every node has joined and node 0 can be reached. Returns False if a node left first."""
        poller, topology = _Poller(self._report_waiting), self._topology
        with self._signals.interruptible():
            while True:
                started, ended = self._attempts.nodes(attempt_id)
                if ended or [attempt_id] != self._attempts.ids()[-1:]:
                    return False
                if missing := [str(node) for node in range(topology.nodes) if node not in started]:
                    poller.pause(f"waiting for node {listed(missing)}")
                elif not topology.master_answers():
                    poller.pause(f"waiting for {topology.master_address}:{topology.master_port} to be reachable")
                else:
                    return True

    def end_attempt(self, outcome: Outcome) -> None:
        """Records how the attempt ended on this node, which will go on to the next."""
        self._record(outcome)

    def leave(self, outcome: Outcome) -> None:
        """Records how this node exits."""
        self._record(outcome)

    def _join(self, attempt_id: str) -> None:
        self._joined = self._awaiting_outcome = attempt_id
        self._attempts.record_start(attempt_id, self._topology.node, self._start)

    def _record(self, outcome: Outcome) -> None:
        if self._awaiting_outcome:
            attempt_id, self._awaiting_outcome = self._awaiting_outcome, None
            self._attempts.record_outcome(attempt_id, self._topology.node, outcome)

    def _report_waiting(self, cause: str) -> None:
        log.info("%s.", cause[0].upper() + cause[1:])

    def _has_our_settings(self, attempt: Attempt) -> bool:
        return attempt.experiment == self._digest and attempt.nodes == self._topology.nodes

    def _fence_predecessor(self, attempt_id: str, started: set[int], ended: set[int]) -> None:
        """Ends the part of an older pod that had this node's number. Raises `Superseded` if that pod is the younger."""
        node = self._topology.node
        if attempt_id == self._joined or node not in started:
            return
        if self._attempts.read_start(attempt_id, node).born > self._start.born:
            raise Superseded(REPLACED)
        if node not in ended:  # it was killed outright, and could record nothing
            self._attempts.record_outcome(
                attempt_id, node, Outcome(ending="crashed", reason=f"node {node} was {KILLED}")
            )


class Leader(Member):
    """Node 0, which admits the experiment, counts the failures, and holds the claim on the run."""

    def __init__(
        self,
        experiment: Experiment,
        topology: Topology,
        owner: Owner,
        signals: Signals,
        admission: Admission | None = None,
        refresh_status: Callable[[Status], Status] = lambda status: status,
    ) -> None:
        """`admission` is the launcher's check, which spares the first attempt its own."""
        super().__init__(experiment, topology, owner, signals)
        self._admission = admission
        self._refresh_status = refresh_status
        self._claim: Claim | None = None

    def next_attempt(self) -> str | Outcome:
        with self._signals.interruptible():
            count = self.count_failures()
        if self._claim and (fatal := self._fatal_outcome_in(self._claim.attempt.id)):
            return fatal
        # A problem is raised only once an attempt is open, because that is where the other nodes read of it.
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
        self._join(attempt_id)
        return attempt_id

    def count_failures(self) -> FailureCount:
        """Waits until every node has said how the last attempt ended, and counts the failures in a row."""
        last = self._attempts.newest()
        if last is None or not last.owner.same_as(self._owner):
            return FailureCount()
        self._fence_predecessor(last.id, *self._attempts.nodes(last.id))
        if not self._has_our_settings(last) or last.status.state in ("succeeded", "failed"):
            return FailureCount()
        poller = _Poller(self._report_waiting)
        while (silent := set.difference(*self._attempts.nodes(last.id))) and not self._fatal_outcome_in(last.id):
            poller.pause(f"waiting for node {listed(map(str, sorted(silent)))} to stop or be replaced")
        return count_failures(last, self._attempts.outcomes(last.id).values(), self.folder.checkpoints.newest_step())

    def wait_for_all_nodes(self, attempt_id: str) -> bool:
        all_came = super().wait_for_all_nodes(attempt_id)
        if self._claim:
            self._claim.update("running")
        return all_came

    def end_attempt(self, outcome: Outcome) -> None:
        super().end_attempt(outcome)
        if self._claim:
            self._claim.update("pending", f"restarting: {outcome.reason}")

    def leave(self, outcome: Outcome) -> None:
        if self._claim and outcome.ending == "fatal":
            self._awaiting_outcome = self._claim.attempt.id  # the other nodes read their exit code there
        super().leave(outcome)
        if self._claim:
            self._claim.release(outcome)

    def _check_failure_limit(self, count: FailureCount) -> PodtrainError | None:
        """Returns the error to give up with, if any. It is raised at once if this pod's own attempt can carry it."""
        limit = self._experiment.cluster_config.max_failures
        if count.failures < limit:
            if count.reason:
                log.info("Starting again (%s). Failures in a row: %d of %d.", count.reason, count.failures, limit)
            return None
        error = PodtrainError(f"Gave up after {limit} attempts in a row failed. The last: {count.reason}")
        if self._claim:
            raise error
        return error

    def _admit(self) -> Admission:
        check_process_count(self._experiment, self._topology.world_size)
        # Only the first attempt may trust the launcher's check, since a file can change between attempts.
        with self._signals.interruptible():
            admission, self._admission = self._admission or admit(self._experiment, self._owner), None
        return admission

    def _open_attempt(self, failures: int) -> str:
        if self._claim:
            self._claim.abandon()
            self._attempts.check_current(self._claim.attempt.id)  # this pod may have been frozen, and replaced
        self._claim = Claim(self._experiment, self._owner, self._topology.nodes, failures, self._refresh_status)
        self.restarts = self._claim.attempt.status.attempts - 1
        self._awaiting_outcome = self._claim.attempt.id
        return self._claim.attempt.id

    def _fatal_outcome_in(self, attempt_id: str) -> Outcome | None:
        outcomes = self._attempts.outcomes(attempt_id).values()
        return next((outcome for outcome in outcomes if outcome.ending == "fatal"), None)

    def _report_waiting(self, cause: str) -> None:
        super()._report_waiting(cause)
        if self._claim:
            self._claim.update("pending", cause)


class Follower(Member):
    """Any node but 0. It joins the attempts that node 0 opens, and exits when node 0 has ended the run."""

    def next_attempt(self) -> str | Outcome:
        with self._signals.interruptible():
            found = self._wait_for_leader()
        if isinstance(found, str):
            self._join(found)
        return found

    def _wait_for_leader(self) -> str | Outcome:
        # An attempt with other settings may be that of a deleted job whose name this one has taken, for this long.
        handover_seconds = self._experiment.cluster_config.grace_seconds + CLAIM_SECONDS
        poller, last_agreed = _Poller(self._report_waiting), time.monotonic()
        while True:
            attempt = self._attempts.newest()
            if attempt and not attempt.owner.same_as(self._owner):
                attempt = None
            leader_disagrees = attempt and attempt.is_live and not self._has_our_settings(attempt)
            if not leader_disagrees:
                last_agreed = time.monotonic()
            elif time.monotonic() - last_agreed > handover_seconds:
                raise InputError(
                    f"Node {self._topology.node} and node 0 read the experiment differently, as when the image changes "
                    "under its tag. Give cluster.image a fixed tag or a digest, and submit again."
                )
            if attempt and (found := self._look_at(attempt)):
                return found
            poller.pause("waiting for node 0")

    def _look_at(self, attempt: Attempt) -> str | Outcome | None:
        """Returns the id of an attempt to join, or the outcome that ends the run, or None to go on waiting."""
        started, ended = self._attempts.nodes(attempt.id)
        self._fence_predecessor(attempt.id, started, ended)
        if self._has_our_settings(attempt) and attempt.status.state == "succeeded":
            return Outcome.success()
        # Node 0 repeats any fatal outcome as its own, which spares N nodes from polling N records each.
        if self._joined and attempt.id >= self._joined and 0 in ended:
            of_leader = self._attempts.outcome(attempt.id, 0)
            if of_leader.ending == "fatal":
                return of_leader
        is_gathering = 0 in started and not ended and self._topology.node not in started
        return attempt.id if self._has_our_settings(attempt) and is_gathering else None


class _Poller:
    """Sleeps between polls. Once the wait is long, it reports each new cause."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._reported: str | None = None
        self._since = time.monotonic()

    def pause(self, cause: str) -> None:
        if cause != self._reported and time.monotonic() - self._since > _QUIET_SECONDS:
            self._reported = cause
            self._report(cause)
        time.sleep(POLL_SECONDS)
