"""How the supervisors of one job meet, through the run folder. Node 0 opens each attempt, and the others join it."""

import threading
import time
from collections.abc import Callable
from dataclasses import dataclass

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded, listed
from train_entry.runs.attempts import Attempt, Ending, Outcome, Owner, most_telling
from train_entry.runs.claim import experiment_digest
from train_entry.runs.folder import RunFolder
from train_entry.supervision.torchrun import KILLED, Topology

POLL_SECONDS = 0.5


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
        self._joined: str | None = None

    def reckon(self) -> Reckoning:
        """On node 0: waits until every node has said how the last attempt ended, and counts the failures."""
        last = self.attempts.newest()
        if last is None or not last.owner.same_as(self.owner):
            return Reckoning()
        self._close_predecessor(last)
        if not self._is_ours(last) or last.status.state in ("succeeded", "failed"):
            return Reckoning()
        while (nodes := self.attempts.nodes(last.id))[0] - nodes[1]:
            if self.fatal_in(last.id):
                break
            time.sleep(POLL_SECONDS)
        outcomes = self.attempts.outcomes(last.id)
        verdict = most_telling([*outcomes.values()] or [Outcome(ending="crashed", reason=KILLED)])
        if self.folder.checkpoints.newest_step() > last.checkpoint_step:
            return Reckoning(0, verdict.reason)
        return Reckoning(last.failures + (verdict.ending in ("crashed", "interrupted")), verdict.reason)

    def next_attempt(self) -> Attempt | Outcome:
        """On other nodes: waits for an attempt to join, or for the run's end."""
        while True:
            attempt = self.attempts.newest()
            if attempt and attempt.owner.same_as(self.owner):
                self._close_predecessor(attempt)
                started, ended = self.attempts.nodes(attempt.id)
                if self._is_ours(attempt) and attempt.status.state == "succeeded":
                    return Outcome(ending="succeeded", exit_code=0)
                if self._joined and attempt.id >= self._joined and (fatal := self.fatal_in(attempt.id)):
                    return fatal
                if self._is_ours(attempt) and 0 in started and not ended and self.topology.node not in started:
                    return attempt
            time.sleep(POLL_SECONDS)

    def join(self, attempt_id: str) -> None:
        self._joined = attempt_id
        self.attempts.record_start(attempt_id, self.topology.node)

    def await_all(self, attempt_id: str, waiting: Callable[[str], None]) -> bool:
        """Until every node has joined. False if one left first."""
        reported, since = None, time.monotonic()
        while True:
            started, ended = self.attempts.nodes(attempt_id)
            missing = [str(node) for node in range(self.topology.nodes) if node not in started]
            if ended or not (missing or not self.topology.master_is_known()):
                return not ended
            if self.topology.node and attempt_id != self.attempts.ids()[-1]:
                return False
            cause = (
                f"waiting for node {listed(missing)}"
                if missing
                else f"waiting for DNS to know {self.topology.master_address}"
            )
            if cause != reported and time.monotonic() - since > 3:
                waiting(reported := cause)
            time.sleep(POLL_SECONDS)

    def fatal_in(self, attempt_id: str) -> Outcome | None:
        return next((o for o in self.attempts.outcomes(attempt_id).values() if o.ending == "fatal"), None)

    def _is_ours(self, attempt: Attempt) -> bool:
        return attempt.experiment == self._digest and attempt.nodes == self.topology.nodes

    def _close_predecessor(self, attempt: Attempt) -> None:
        """A pod that was killed outright could record nothing, so the one that replaces it does."""
        started, ended = self.attempts.nodes(attempt.id)
        node = self.topology.node
        if attempt.id != self._joined and node in started - ended:
            self.attempts.record_outcome(
                attempt.id, node, Outcome(ending="crashed", reason=f"node {node} was {KILLED}")
            )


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
        if node in ended and not self._announced:
            self.superseded = Superseded("Another pod has taken this one's place, so this one stops.")
        elif self.announcement and not self._announced:
            self._announced = True
            attempts.record_outcome(self._attempt_id, node, self.announcement)
        if ended - {node} and self.peer_ending is None:
            ending = most_telling(list(attempts.outcomes(self._attempt_id).values())).ending
            self.peer_ending = None if ending == "succeeded" else ending
        try:
            attempts.check_current(self._attempt_id)
        except Superseded as error:
            self.superseded = error

    def finish(self) -> None:
        self._over.set()
        self.join()
        self.announcement = None
        self.look()
