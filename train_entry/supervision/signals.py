"""The signals that ask a supervisor to stop."""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from types import FrameType

from train_entry.runs.outcome import Outcome
from train_entry.storage import retry_policy
from train_entry.supervision.decisions import eviction
from train_entry.supervision.topology import Topology

_PARTING_RETRY_SECONDS = 20
_DEADLINE_GRACE_SECONDS = 3600


def shorten_retries(seconds: float = _PARTING_RETRY_SECONDS) -> None:
    """Keeps an outage of the store from holding up the supervisor's exit. The workers go on retrying."""
    retry_policy.seconds = min(retry_policy.seconds, seconds)


class WaitInterrupted(BaseException):
    """A signal cut short a wait during which there were no workers to stop."""


class Signals:
    """Records each signal. Only within `interruptible` does one raise, so that no write is left half done."""

    def __init__(self, topology: Topology) -> None:
        self.received: list[int] = []
        self.on_signal: Callable[[], None] = lambda: None
        self.cause: Outcome | None = None
        """Why the supervisor has signalled itself, if it has."""
        self._topology = topology
        self._is_interruptible = False

    def stop_for(self, cause: Outcome) -> None:
        """Stops the node as an eviction would, but with this outcome. Any thread may call it."""
        if not self.received:
            self.cause = cause
            signal.pthread_kill(threading.main_thread().ident or 0, signal.SIGTERM)

    def outcome(self) -> Outcome | None:
        """Returns the outcome with which the node is to stop, or None if no signal has come."""
        return (self.cause or eviction(self._topology, self.received[0])) if self.received else None

    def grace_seconds(self, of_an_eviction: float) -> float:
        """Returns how long the workers have to store a checkpoint. At the job's deadline no kubelet counts it."""
        return max(of_an_eviction, _DEADLINE_GRACE_SECONDS if self.cause and self.cause.ending == "fatal" else 0)

    def is_from_outside(self) -> bool:
        """Returns whether a signal has come from anybody but `stop_for`."""
        return len(self.received) > bool(self.cause)

    def is_urgent(self) -> bool:
        """Returns whether the user has pressed Ctrl-C twice, and so does not want to wait for a checkpoint."""
        return self.received.count(signal.SIGINT) > 1

    def install(self) -> None:
        """Handles SIGTERM, SIGINT and, unless nohup has it ignored, SIGHUP."""
        signal.signal(signal.SIGTERM, self.handle)
        signal.signal(signal.SIGINT, self.handle)
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:
            signal.signal(signal.SIGHUP, self.handle)

    def handle(self, number: int, frame: FrameType | None = None) -> None:
        self.received.append(number)
        shorten_retries(0 if self.is_urgent() else _PARTING_RETRY_SECONDS)
        self.on_signal()
        if self._is_interruptible and self.is_from_outside():
            self._is_interruptible = False
            raise WaitInterrupted

    @contextlib.contextmanager
    def interruptible(self) -> Iterator[None]:
        """Raises `WaitInterrupted` if a signal has come already, or comes within the block.

        The signal of `stop_for` does not raise, so that the start goes on until there is an attempt to record it in.
        """
        self._is_interruptible = True
        try:
            if self.is_from_outside():
                raise WaitInterrupted
            yield
        finally:
            self._is_interruptible = False
