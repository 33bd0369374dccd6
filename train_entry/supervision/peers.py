"""How the supervisors of one job meet, through the run folder. Node 0 opens each attempt, and the others join it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Superseded, listed
from train_entry.runs.attempts import CLAIM_SECONDS, Attempt, Ending, Outcome, Owner, Start, most_telling
from train_entry.runs.claim import experiment_digest
from train_entry.runs.folder import RunFolder
from train_entry.supervision.torchrun import KILLED, Topology

POLL_SECONDS = 0.5
_REPLACED = "Another pod has taken this one's place, so this one stops."


@dataclass(frozen=True)
class Reckoning:
    failures: int = 0
    reason: str | None = None


class Peers:
    def __init__(self, experiment: Experiment, owner: Owner, topology: Topology) -> None:
        self.folder = RunFolder(experiment.output)
        self.attempts = self.folder.attempts
        self.owner = owner
        self.topology = topology
        self._digest = experiment_digest(experiment)
        # For so long, an attempt that differs may be that of a deleted job whose name this one has taken.
        self._handover_seconds = experiment.placement.grace_seconds + CLAIM_SECONDS
        self._start = Start(born=time.time())
        self._joined: str | None = None

    def reckon(self, waiting: Callable[[str], None]) -> Reckoning:
        """On node 0: waits until every node has said how the last attempt ended, and counts the failures."""
        last = self.attempts.newest()
        if last is None or not last.owner.same_as(self.owner):
            return Reckoning()
        self._settle_namesake(last.id, *self.attempts.nodes(last.id))
        if not self._is_ours(last) or last.status.state in ("succeeded", "failed"):
            return Reckoning()
        pause = _Pause(waiting)
        while silent := set.difference(*self.attempts.nodes(last.id)):
            if self.fatal_in(last.id):
                break
            pause(f"waiting for node {listed(map(str, sorted(silent)))} to stop or be replaced")
        outcomes = self.attempts.outcomes(last.id)
        verdict = most_telling([*outcomes.values()] or [Outcome(ending="crashed", reason=KILLED)])
        if self.folder.checkpoints.newest_step() > last.checkpoint_step:
            return Reckoning(0, verdict.reason)
        return Reckoning(last.failures + (verdict.ending in ("crashed", "interrupted")), verdict.reason)

    def next_attempt(self, waiting: Callable[[str], None]) -> Attempt | Outcome:
        """On other nodes: waits for an attempt to join, or for the run's end."""
        pause, since = _Pause(waiting), time.monotonic()
        while True:
            attempt = self.attempts.newest()
            if not (attempt and attempt.owner.same_as(self.owner) and attempt.is_live and not self._is_ours(attempt)):
                since = time.monotonic()
            elif time.monotonic() - since > self._handover_seconds:
                raise InputError(
                    f"Node {self.topology.node} and node 0 read the experiment differently, as when the image changes "
                    "under its tag. Give cluster.image a fixed tag or a digest, and submit again."
                )
            if attempt and attempt.owner.same_as(self.owner):
                started, ended = self.attempts.nodes(attempt.id)
                self._settle_namesake(attempt.id, started, ended)
                if self._is_ours(attempt) and attempt.status.state == "succeeded":
                    return Outcome(ending="succeeded", exit_code=0)
                # Node 0 repeats any fatal outcome as its own, which spares N nodes from polling N records each.
                if self._joined and attempt.id >= self._joined and 0 in ended:
                    outcome = self.attempts.outcome(attempt.id, 0)
                    if outcome.ending == "fatal":
                        return outcome
                if self._is_ours(attempt) and 0 in started and not ended and self.topology.node not in started:
                    return attempt
            pause("waiting for node 0")

    def join(self, attempt_id: str) -> None:
        self._joined = attempt_id
        self.attempts.record_start(attempt_id, self.topology.node, self._start)

    def await_all(self, attempt_id: str, waiting: Callable[[str], None]) -> bool:
        """Until every node has joined. False if one left first."""
        pause = _Pause(waiting)
        while True:
            started, ended = self.attempts.nodes(attempt_id)
            if ended or [attempt_id] != self.attempts.ids()[-1:]:
                return False
            if missing := [str(node) for node in range(self.topology.nodes) if node not in started]:
                pause(f"waiting for node {listed(missing)}")
            elif not self.topology.master_answers():
                pause(f"waiting for {self.topology.master_address}:{self.topology.master_port} to be reachable")
            else:
                return True

    def fatal_in(self, attempt_id: str) -> Outcome | None:
        return next((o for o in self.attempts.outcomes(attempt_id).values() if o.ending == "fatal"), None)

    def _is_ours(self, attempt: Attempt) -> bool:
        return attempt.experiment == self._digest and attempt.nodes == self.topology.nodes

    def _settle_namesake(self, attempt_id: str, started: set[int], ended: set[int]) -> None:
        """Deals with another pod that took part under this node's number. Raises `Superseded` if it is younger."""
        node = self.topology.node
        if attempt_id == self._joined or node not in started:
            return
        if self.attempts.start(attempt_id, node).born > self._start.born:
            raise Superseded(_REPLACED)
        if node not in ended:  # it was killed outright, and could record nothing
            outcome = Outcome(ending="crashed", reason=f"node {node} was {KILLED}")
            self.attempts.record_outcome(attempt_id, node, outcome)


class _Pause:
    """Sleeps between polls. Once the wait is long, it reports each new cause."""

    def __init__(self, report: Callable[[str], None]) -> None:
        self._report = report
        self._reported: str | None = None
        self._since = time.monotonic()

    def __call__(self, cause: str) -> None:
        if cause != self._reported and time.monotonic() - self._since > 3:
            self._reported = cause
            self._report(cause)
        time.sleep(POLL_SECONDS)


class Lookout(threading.Thread):
    """Watches the run folder while workers run. It is a thread, so that a slow store delays no signal."""

    def __init__(self, peers: Peers, attempt_id: str, store_log: Callable[[], None]) -> None:
        super().__init__(name="podtrain-lookout", daemon=True)
        self.peer_ending: Ending | None = None
        self.superseded: Superseded | None = None
        self.announcement: Outcome | None = None
        """Recorded as this node's outcome without waiting for the workers, so that the peers stop theirs."""
        self._peers = peers
        self._attempt_id = attempt_id
        self._store_log = store_log
        self._over = threading.Event()
        self._announced = False
        self._outcomes: dict[int, Outcome] = {}

    def run(self) -> None:
        stored = time.monotonic()
        while not self._over.wait(1):
            try:
                self.look()
                if time.monotonic() - stored > 5:
                    self._store_log()
                    stored = time.monotonic()
            except PodtrainError as error:
                log.warning("%s", error)

    def look(self) -> None:
        attempts, node = self._peers.attempts, self._peers.topology.node
        ended = attempts.nodes(self._attempt_id)[1]
        self._check_place(ended)
        if self.announcement and not self._announced and node not in ended:
            self._announced = True
            attempts.record_outcome(self._attempt_id, node, self.announcement)
        # A peer that only lost contact often reports before the one that says why.
        for peer in ended - {node} - self._outcomes.keys():
            self._outcomes[peer] = attempts.outcome(self._attempt_id, peer)
            ending = most_telling(list(self._outcomes.values())).ending
            self.peer_ending = None if ending == "succeeded" else ending

    def finish(self) -> None:
        self._over.set()
        self.join()
        self.announcement = None
        self._check_place(self._peers.attempts.nodes(self._attempt_id)[1])

    def _check_place(self, ended: set[int]) -> None:
        if self._peers.topology.node in ended and not self._announced:
            self.superseded = Superseded(_REPLACED)
        try:
            self._peers.attempts.check_current(self._attempt_id)
        except Superseded as error:
            self.superseded = error
