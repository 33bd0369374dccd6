"""What the supervisor of a single node decides, as pure functions. Nothing here reads a clock, a file or a process."""

import enum
import math
import signal
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from train_entry.errors import PodtrainError, StorageError, Superseded
from train_entry.runs.attempts import Attempt
from train_entry.runs.outcome import Outcome, most_telling

KILLED = "killed, possibly out of memory"
REPLACED = "Another pod has taken this one's place, so this one stops."
OTHER_SETTINGS = (
    "Its podtrain version, experiment or data differ from the job's, as when the image changes under its tag. "
    "Give cluster.image a fixed tag or a digest."
)
RESERVED_SECONDS = 5
"""The end of a pod's grace period, which is kept for recording the outcome."""


@dataclass(frozen=True)
class Node:
    """The supervisor's place in its job. A local run is node 0, and is in no pod."""

    index: int
    in_pod: bool
    grace_seconds: float


@dataclass(frozen=True)
class AttemptState:
    """What the supervisor has learned while its workers run."""

    signals: tuple[int, ...] = ()
    stop_cause: Outcome | None = None
    """Why the workers were asked to stop, once they were."""
    deadline: float = math.inf
    """When the workers are killed, even if they are still storing their checkpoint."""
    is_superseded: bool = False


@dataclass(frozen=True)
class SignalReceived:
    """The supervisor got SIGTERM, SIGINT or SIGHUP."""

    number: int


@dataclass(frozen=True)
class WorkerFailed:
    """One of this node's workers failed, died, froze or hangs."""

    outcome: Outcome


@dataclass(frozen=True)
class TakenOver:
    """A newer attempt, or a younger pod, has taken this one's place."""


@dataclass(frozen=True)
class Tick:
    """Time has passed. A worker has work to save once it has begun to train."""

    has_work_to_save: bool


Event = SignalReceived | WorkerFailed | TakenOver | Tick


class Action(enum.Enum):
    REQUEST_STOP = "ask the workers to store a checkpoint and stop"
    ANNOUNCE_EVICTION = "record the eviction now, so that it is no crash even if the pod is killed"
    FREE_SURVIVORS = "kill the frozen workers, and have the others abort their collectives"
    KILL_WORKERS = "end the attempt on this node now"


def decide(node: Node, state: AttemptState, event: Event, now: float) -> tuple[AttemptState, list[Action]]:
    """Returns the state after an event, and what to do about it."""
    end_of_grace = now + node.grace_seconds - RESERVED_SECONDS
    cause, actions = None, []
    match event:
        case SignalReceived(number):
            state = replace(state, signals=(*state.signals, number))
            cause = eviction(node, state.signals)
        case WorkerFailed(outcome):
            state, cause = replace(state, deadline=min(state.deadline, end_of_grace)), outcome
            actions.append(Action.FREE_SURVIVORS)
        case TakenOver():
            state = replace(state, is_superseded=True)
        case Tick(has_work_to_save) if _is_time_to_kill(state, has_work_to_save, now):
            actions.append(Action.KILL_WORKERS)

    if cause and state.stop_cause is None:
        # On a user's own machine, nothing limits the time that the checkpoint of a stop may take.
        state = replace(state, stop_cause=cause, deadline=end_of_grace if node.in_pod else state.deadline)
        actions.append(Action.REQUEST_STOP)
        if isinstance(event, SignalReceived):
            actions.append(Action.ANNOUNCE_EVICTION)
    return state, actions


def _is_time_to_kill(state: AttemptState, has_work_to_save: bool, now: float) -> bool:
    if now >= state.deadline or is_urgent(state.signals) or has_lost_the_run(state):
        return True
    return state.stop_cause is not None and not has_work_to_save


def is_urgent(signals: Sequence[int]) -> bool:
    """Returns whether the user has pressed Ctrl-C twice, and so does not want to wait for a checkpoint."""
    return list(signals).count(signal.SIGINT) > 1


def has_lost_the_run(state: AttemptState) -> bool:
    """Returns whether another writer has the run. A replacement may follow an announced eviction at once."""
    return state.is_superseded and not state.signals


def eviction(node: Node, signals: Sequence[int]) -> Outcome:
    """Returns the outcome of a node that got signals. The first one counts."""
    if node.in_pod:
        return Outcome.eviction(signal.SIGTERM, f"node {node.index} was evicted or deleted")
    number = signal.SIGINT if signals[0] == signal.SIGINT else signal.SIGTERM
    return Outcome.eviction(number, f"stopped by {number.name}")


def attempt_outcome(node: Node, state: AttemptState, of_workers: Outcome) -> Outcome:
    """Returns how the attempt ended on this node, given what its workers said."""
    if of_workers.ending in ("fatal", "succeeded"):
        return of_workers
    # Workers that were killed on purpose said nothing, and did not crash.
    return eviction(node, state.signals) if state.signals else state.stop_cause or of_workers


def should_exit(outcome: Outcome) -> bool:
    """Returns whether the supervisor exits after an attempt, or goes on to the next."""
    return outcome.ending in ("fatal", "evicted", "succeeded") or outcome.needs_new_pod


def outcome_of_own_error(node: Node, signals: Sequence[int], error: PodtrainError) -> Outcome:
    """Returns how the supervisor exits when it fails itself, and not its workers."""
    if isinstance(error, Superseded):
        # In a pod, a final exit code would fail the job that the newer attempt belongs to.
        return (
            Outcome.eviction(signal.SIGTERM, str(error)) if node.in_pod else Outcome(ending="fatal", reason=str(error))
        )
    if signals and isinstance(error, StorageError):  # the signal cut the retries short
        return eviction(node, signals)
    return Outcome.of_error(error)


@dataclass(frozen=True)
class FailureCount:
    """The attempts in a row that failed with no new checkpoint, and why the last one ended."""

    failures: int = 0
    reason: str | None = None


def count_failures(last: Attempt, outcomes: Collection[Outcome], newest_checkpoint: int) -> FailureCount:
    """Returns the count after the attempt `last`, whose nodes ended with `outcomes`. An eviction is no failure."""
    verdict = most_telling(outcomes or [Outcome(ending="crashed", reason=KILLED)])
    if newest_checkpoint > last.checkpoint_step and not verdict.is_at_limit:
        return FailureCount(0, verdict.reason)
    return FailureCount(last.failures + (verdict.ending in ("crashed", "interrupted")), verdict.reason)
