"""The signals that ask a supervisor to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from train_entry.runs.outcome import Outcome
from train_entry.storage import retry_policy
from train_entry.supervision.decisions import is_urgent

PARTING_RETRY_SECONDS = 20
"""How long a supervisor that is about to exit retries the store."""
_DEADLINE_GRACE_SECONDS = 3600


class WaitInterrupted(BaseException):
    """A signal cut short a wait during which there were no workers to stop."""


class Signals:
    """Notes each signal. Only within `interruptible` does one raise, so that no write is left half done."""

    def __init__(self) -> None:
        self.received: list[int] = []
        self.on_signal: Callable[[], None] = lambda: None
        self.cause: Outcome | None = None
        """Why the supervisor has signalled itself, if it has."""
        self._is_interruptible = False

    def stop_for(self, cause: Outcome) -> None:
        """Stops the node as an eviction would, but with this outcome. Any thread may call it."""
        if not self.received:
            self.cause = cause
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def explain(self, outcome: Outcome) -> Outcome:
        """Returns the true cause in place of an eviction that `stop_for` began."""
        return self.cause if self.cause and outcome.ending == "evicted" else outcome

    def grace_seconds(self, of_an_eviction: float) -> float:
        """Returns how long the workers have to store a checkpoint. At the job's deadline no kubelet counts it."""
        return max(of_an_eviction, _DEADLINE_GRACE_SECONDS if self.cause and self.cause.ending == "fatal" else 0)

    def is_hurried(self) -> bool:
        """Returns whether anybody else has asked the node to stop."""
        return len(self.received) > bool(self.cause)

    def install(self) -> None:
        """Handles SIGTERM, SIGINT and, unless nohup has it ignored, SIGHUP."""
        signal.signal(signal.SIGTERM, self.handle)
        signal.signal(signal.SIGINT, self.handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self.handle)

    def handle(self, number: int, frame: FrameType | None = None) -> None:
        self.received.append(number)
        # An outage must not hold up the exit. The workers, which have the checkpoint to store, go on retrying.
        retry_policy.seconds = 0 if is_urgent(self.received) else min(retry_policy.seconds, PARTING_RETRY_SECONDS)
        self.on_signal()
        if self._is_interruptible and self.is_hurried():
            self._is_interruptible = False
            raise WaitInterrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises `WaitInterrupted` if a signal has come already, or comes within the block.

        That of `stop_for` does not count, so that the start goes on until there is an attempt to record its cause in.
        """
        self._is_interruptible = True
        try:
            if self.is_hurried():
                raise WaitInterrupted
            yield
        finally:
            self._is_interruptible = False
