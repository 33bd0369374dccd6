"""The agreement's inputs and outputs: heartbeats, requests to the run folder, and its answers."""

from dataclasses import dataclass
from typing import Literal

from train_entry.runs.groups import NO_POSITION, Group, JobKey, Member
from train_entry.runs.outcome import Outcome

Phase = Literal["loading", "warm", "kept out", "gone"]
"""A member is warm once its workers have loaded the model and the data, and so can join a group."""


@dataclass(frozen=True)
class Rules:
    """The job's limits, and the agreement's times in seconds. No time is ever compared between two clocks."""

    nodes: int
    min_nodes: int
    max_failures: int
    starts_from_checkpoint: bool = False
    """Whether the members hold only pieces of one state, so that each group goes back to what is stored."""
    beat: float = 0.25
    silence: float = 10
    """How long a member of a working group may be silent."""
    short_silence: float = 2
    """How long a member may be silent at any other time, such as after a collective has failed."""
    lease: float = 10
    """How long the leader's status must stand still before others may replace a group that they cannot reach."""
    poll: float = 1
    """How often a coordinator that does not train reads the run folder. Others take five times as long."""


@dataclass(frozen=True)
class MemberState:
    """What a member's workers are doing."""

    phase: Phase = "loading"
    last_group_entered: int = 0
    """The last group that any of them has entered."""
    last_group_left: int = 0
    """The last group that all of them have left."""
    last_group_broken: int = 0
    """The last group in which one of their collectives failed."""
    position: int = NO_POSITION
    """Where their state stood when they left that group."""
    saved_position: int = NO_POSITION
    """The position of the last checkpoint that they stored."""
    is_leaving: bool = False
    store_port: int = 0
    """The port of the member's gate, through which the others reach its TCPStore if it leads."""
    reason: str | None = None
    """Why the member is kept out or gone, or else why its predecessor died."""

    @property
    def is_in_a_group(self) -> bool:
        return self.last_group_left < self.last_group_entered


@dataclass(frozen=True)
class Beat:
    """A heartbeat. A member sends them to its coordinator, which answers each."""

    sender: Member
    job: JobKey
    state: MemberState
    group: int
    """The number of the newest group that the sender has read."""
    last_group_broken: int
    saved_position: int
    """The furthest checkpoint that the sender has heard of."""
    follows: Member | None
    """The sender's coordinator, once that has answered it."""
    is_over: bool
    """Whether the run folder says that the run has ended."""
    is_answer: bool = False


@dataclass(frozen=True)
class Send:
    to: Member
    beat: Beat


@dataclass(frozen=True)
class ReadFolder:
    """A request to read the run folder, which is answered with a `FolderView`."""

    with_checkpoint: bool
    with_nodes: bool


@dataclass(frozen=True)
class ProposeGroup:
    """A request to create a group, and then to read the folder. A group with no `attempt` gets a new one."""

    group: Group


@dataclass(frozen=True)
class FolderView:
    """What the run folder held at one moment."""

    group: Group | None
    next_number: int
    is_stale: bool = False
    """Whether the group belongs to a run that had ended before this pod began."""
    lease: float | None = None
    """A value that the group's leader changes every few seconds."""
    is_released: bool = False
    """Whether the leader has given up the run."""
    verdict: Outcome | None = None
    """How the run has ended, if it has."""
    checkpoint: int | None = None
    """The position of the newest checkpoint, if it was asked for."""
    nodes: tuple[Member, ...] = ()


@dataclass(frozen=True)
class AgreementState:
    """What the agreement knows at one moment."""

    group: Group | None
    is_foreign: bool
    """Whether the job has a group whose settings differ from this member's."""
    last_group_broken: int
    last_group_paused: int
    may_exit: bool
    is_replaced: bool
    verdict: Outcome | None
    heard: list[Beat]
    """Each other node's last heartbeat. Only a coordinator hears from all."""
