"""Watches the run folder for news of the other nodes while this node's workers run."""

import threading
import time
from collections.abc import Callable

from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded
from train_entry.runs.attempts import Attempts
from train_entry.runs.outcome import Ending, Outcome, most_telling

REPLACED = "Another pod has taken this one's place, so this one stops."

_STORE_LOG_SECONDS = 5


class PeerWatcher(threading.Thread):
    """Polls the attempt's records once a second. It is a thread, so that a slow store delays no signal."""

    def __init__(self, attempts: Attempts, attempt_id: str, node: int, store_log: Callable[[], None]) -> None:
        super().__init__(name="podtrain-peer-watcher", daemon=True)
        self.peer_ending: Ending | None = None
        """The most telling way in which another node has ended, other than by success."""
        self.superseded: Superseded | None = None
        self.announcement: Outcome | None = None
        """An outcome to record for this node without waiting for its workers, so that the peers stop theirs."""
        self._attempts = attempts
        self._attempt_id = attempt_id
        self._node = node
        self._store_log = store_log
        self._finished = threading.Event()
        self._has_announced = False
        self._outcomes: dict[int, Outcome] = {}

    def run(self) -> None:
        stored_at = time.monotonic()
        while not self._finished.wait(1):
            try:
                self.poll()
                if time.monotonic() - stored_at > _STORE_LOG_SECONDS:
                    self._store_log()
                    stored_at = time.monotonic()
            except PodtrainError as error:
                log.warning("%s", error)

    def poll(self) -> None:
        _, ended = self._attempts.nodes(self._attempt_id)
        self._check_not_replaced(ended)
        if self.announcement and not self._has_announced and self._node not in ended:
            self._has_announced = True
            self._attempts.record_outcome(self._attempt_id, self._node, self.announcement)
        # A peer that only lost contact often reports before the one that says why.
        for peer in ended - {self._node} - self._outcomes.keys():
            self._outcomes[peer] = self._attempts.outcome(self._attempt_id, peer)
            ending = most_telling(self._outcomes.values()).ending
            self.peer_ending = None if ending == "succeeded" else ending

    def finish(self) -> None:
        """Stops the thread, and checks once more whether this node was replaced."""
        self._finished.set()
        self.join()
        self.announcement = None
        self._check_not_replaced(self._attempts.nodes(self._attempt_id)[1])

    def _check_not_replaced(self, ended: set[int]) -> None:
        if self._node in ended and not self._has_announced:
            self.superseded = Superseded(REPLACED)
        try:
            self._attempts.check_current(self._attempt_id)
        except Superseded as error:
            self.superseded = error
