"""Chooses the rank whose state a new group goes on from."""

from collections.abc import Sequence


def choose_source(holdings: Sequence[tuple[int, int]]) -> tuple[int, list[int]]:
    """Returns the first of the ranks that are furthest, and the ranks whose state differs from its.

    Each rank gives its position, and the number of the group in which its state last changed. That number tells apart
    two states at one position that different sides of a split have reached.
    """
    source = max(range(len(holdings)), key=lambda rank: holdings[rank][0])
    return source, [rank for rank, holding in enumerate(holdings) if holding != holdings[source]]
