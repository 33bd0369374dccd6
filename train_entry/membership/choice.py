"""Chooses the next group and the rank whose state it starts from, as pure functions."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from train_entry.membership.messages import MemberState, Rules
from train_entry.runs.groups import NO_POSITION, Group, JobKey, Member


@dataclass(frozen=True)
class GroupInputs:
    """What a coordinator knows once every member of the last group has left it or fallen silent."""

    last: Group | None
    """The job's newest group."""
    present: Mapping[Member, MemberState]
    saved_position: int
    """The position of the furthest checkpoint."""
    failure: str | None
    """Why the last group broke, unless it ended in order."""


def choose_group(known: GroupInputs, rules: Rules, job: JobKey, number: int) -> Group | None:
    """Returns the group that should follow the last, or None if that one should stay."""
    last, present = known.last, known.present
    warm = [member for member in sorted(present) if present[member].phase == "warm"]
    staying = [member for member in warm if not present[member].is_leaving]
    furthest = max((present[member].position for member in warm), default=NO_POSITION)
    holders = [member for member in warm if present[member].position == furthest]
    is_saved = furthest <= known.saved_position
    start = max(furthest, known.saved_position)
    failures, reason = _count_failures(known, start)

    # What only a leaving member holds must be stored first, since a new leader would cut that checkpoint off.
    keeps_all = is_saved or any(member in staying for member in holders)
    trains = len(staying) >= rules.min_nodes and keeps_all and failures < rules.max_failures
    if trains:
        candidates = staying
    elif not is_saved:
        candidates = [member for member in holders if member in staying] or holders
    else:
        candidates = [m for m in sorted(present) if present[m].phase != "gone" and not present[m].is_leaving]
    if not candidates:
        return None
    leader = last.leader if last and last.leader in candidates else max(candidates, key=lambda m: present[m].position)
    members = (leader, *(m for m in staying if m != leader)) if trains else () if is_saved else (leader,)
    if last and not (trains or last.trains) and leader == last.leader and members in ((), last.members):
        return None

    # A state from outside the last group may be of another branch, whose history the leader's files do not hold.
    outsiders = [present[member].position for member in set(members) - set(last.members if last else ())]
    keeps_attempt = last and leader == last.leader and max(outsiders, default=NO_POSITION) <= present[leader].position
    keeps_attempt = keeps_attempt and not (trains and rules.starts_from_checkpoint)
    return Group(
        number=number,
        job=job,
        attempt=last.attempt if last and keeps_attempt else "",
        leader=leader,
        members=members,
        trains=trains,
        store_port=present[leader].store_port,
        position=start,
        furthest=max(start, last.furthest) if last else start,
        has_trained=trains or bool(last and last.has_trained),
        failures=failures,
        reason=reason,
    )


def _count_failures(known: GroupInputs, start: int) -> tuple[int, str | None]:
    """Returns how many groups in a row have broken without getting any further, and why the last did.

    Steps that are made again after a return to the checkpoint do not count as getting further.
    """
    last = known.last
    if last is None or start > last.furthest:
        return 0, known.failure
    return (last.failures + 1, known.failure) if known.failure else (last.failures, last.reason)


def choose_source(holdings: Sequence[tuple[int, int]], oldest_group: int = 0) -> tuple[int, list[int]]:
    """Returns the first of the ranks that are furthest, and the ranks whose state differs from that one's.

    A rank's holding is its position, and the number of the group in which its state last changed. That number tells
    apart two states at one position that different sides of a network split have reached.

    `oldest_group` is the group in which the leader began to write. An older state is passed over, since it is of
    another branch than the history that the leader has stored.
    """
    eligible = [rank for rank, (_, group) in enumerate(holdings) if rank == 0 or group >= oldest_group]
    source = max(eligible, key=lambda rank: holdings[rank][0])
    return source, [rank for rank, holding in enumerate(holdings) if holding != holdings[source]]
