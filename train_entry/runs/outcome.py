"""How an attempt ended. Workers, supervisors and the Python API all say it with an `Outcome`."""

from collections.abc import Iterable
from typing import Literal, Self, get_args

from train_entry.errors import PeerLost, PodtrainError, Stopped, Superseded, whole_text
from train_entry.runs.status import State
from train_entry.storage.records import Message, Record

Ending = Literal["fatal", "evicted", "crashed", "interrupted", "succeeded"]
"""The ways in which an attempt ends on a node, ordered by how well each explains the run's end.

- fatal: another attempt would fail in the same way.
- evicted: this node got a signal to stop.
- crashed: something failed that another attempt may get past.
- interrupted: this node stopped because it was asked to, or because another did.
- succeeded: the run is trained to its end.
"""

_FIRST_SIGNAL_CODE = 128


class Outcome(Record):
    """How an attempt ended on one node. The run's state and the process's exit code both follow from it."""

    format: int = 1
    ending: Ending
    reason: Message | None = None
    exit_code: int = 1
    is_at_limit: bool = False
    """Whether the pod passed a limit of its own. The next would too, so a new checkpoint does not forgive it."""

    @classmethod
    def success(cls, reason: str | None = None) -> Self:
        return cls(ending="succeeded", reason=reason, exit_code=0)

    @classmethod
    def eviction(cls, signal_number: int, reason: str) -> Self:
        """Returns the outcome of a node that a signal stopped. The exit code is 128 plus the signal's number."""
        return cls(ending="evicted", reason=reason, exit_code=_FIRST_SIGNAL_CODE + signal_number)

    @classmethod
    def failure_of_pod(cls, reason: str, is_at_limit: bool = False) -> Self:
        """Returns a crash that counts as a failure, with the exit code on which Kubernetes replaces the pod."""
        return cls(ending="crashed", reason=reason, exit_code=Stopped.exit_code, is_at_limit=is_at_limit)

    @classmethod
    def of_error(cls, error: BaseException) -> Self:
        """Returns the outcome of an attempt that ended by raising `error`."""
        if isinstance(error, Stopped | KeyboardInterrupt):
            return cls(ending="interrupted", reason="stopped on request", exit_code=Stopped.exit_code)
        if isinstance(error, PeerLost | Superseded):
            return cls(ending="interrupted", reason=str(error), exit_code=error.exit_code)
        if isinstance(error, PodtrainError):
            return cls(ending="fatal", reason=str(error), exit_code=error.exit_code)
        return cls(ending="crashed", reason=f"{type(error).__name__}: {whole_text(error)}")

    @property
    def needs_new_pod(self) -> bool:
        """Whether this is a crash that another start in the same pod would not get past."""
        return self.ending == "crashed" and self.exit_code >= _FIRST_SIGNAL_CODE

    @property
    def state(self) -> State:
        """The state of the run if no attempt follows this one."""
        return state_after(self.exit_code)


def state_after(exit_code: int) -> State:
    """Returns the state of a run whose last process exited with this code."""
    if exit_code == 0:
        return "succeeded"
    return "stopped" if exit_code >= _FIRST_SIGNAL_CODE else "failed"


def most_telling(outcomes: Iterable[Outcome]) -> Outcome:
    """Returns the outcome that best explains the others."""
    return min(outcomes, key=lambda outcome: get_args(Ending).index(outcome.ending))
