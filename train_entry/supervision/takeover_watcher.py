"""Watches the run folder, while the workers of a single node run, for another writer that takes the run over."""

import threading

from train_entry.console import log
from train_entry.errors import PodtrainError, Superseded
from train_entry.runs.attempts import Attempts
from train_entry.runs.outcome import Outcome
from train_entry.supervision.decisions import REPLACED


class TakeoverWatcher(threading.Thread):
    """Polls the attempt's records once a second. It is a thread, so that a slow store delays no signal."""

    def __init__(self, attempts: Attempts, attempt_id: str) -> None:
        super().__init__(name="podtrain-takeover-watcher", daemon=True)
        self.superseded: Superseded | None = None
        self.announcement: Outcome | None = None
        """An eviction to record without waiting for the workers, so that it is no crash even if the pod is killed."""
        self._attempts = attempts
        self._attempt_id = attempt_id
        self._finished = threading.Event()
        self._has_announced = False

    def run(self) -> None:
        while not self._finished.wait(1):
            try:
                self._poll()
            except PodtrainError as error:
                log.warning("%s", error)

    def finish(self) -> None:
        """Stops the thread, and checks once more whether this node was replaced."""
        self._finished.set()
        self.join()
        self.announcement = None
        self._poll()

    def _poll(self) -> None:
        has_ended = 0 in self._attempts.nodes(self._attempt_id)[1]
        if has_ended and not self._has_announced:
            self.superseded = Superseded(REPLACED)
        try:
            self._attempts.check_current(self._attempt_id)
        except Superseded as error:
            self.superseded = error
        if self.announcement and not (self._has_announced or has_ended):
            self._has_announced = True
            self._attempts.record_outcome(self._attempt_id, 0, self.announcement)
