"""Chooses the rank whose state a new group goes on from."""

from collections.abc import Sequence


def choose_source(holdings: Sequence[tuple[int, int]], oldest_group: int = 0) -> tuple[int, list[int]]:
    """Returns the first of the ranks that are furthest, and the ranks whose state differs from its.

    Each rank gives its position, and the number of the group in which its state last changed. That number tells apart
    two states at one position that different sides of a split have reached.

    A leader that writes on gives the group in which it began. A state from before that is of another branch than the
    history that it has stored, and is passed over.
    """
    eligible = [rank for rank, (_, group) in enumerate(holdings) if rank == 0 or group >= oldest_group]
    source = max(eligible, key=lambda rank: holdings[rank][0])
    return source, [rank for rank, holding in enumerate(holdings) if holding != holdings[source]]
