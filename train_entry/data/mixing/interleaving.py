"""Decides which source gives each example of a mixture's endless sequence, by arithmetic on its position alone.

The sources are the leaves of a Huffman tree of their shares. Each node deals its positions to its two children by
Bresenham's rule, which errs by less than one example in any stretch. A child inherits only its share of that error, and
the shares grow at least as Fibonacci's numbers do towards the root. So in any stretch, a source's count is less than
1 + 1 + 1/2 + 1/3 + 1/5 + ... < 3.4 from its share, however many sources there are.
"""

import heapq
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from fractions import Fraction

import numpy as np

# With this, a position within an epoch times a numerator fits in 64 bits.
_LARGEST_DENOMINATOR = 2**31


@dataclass(frozen=True)
class _Node:
    left: "_Node | str"
    right: "_Node | str"
    share_of_left: Fraction


@dataclass(frozen=True)
class Draws:
    """What one source gives to a stretch of the sequence."""

    source: str
    earlier: int
    """How many examples it has given before the stretch."""
    places: np.ndarray
    """The places in the stretch that it fills."""


class Interleaving:
    """The order of the sources, for their positive `shares` by name."""

    def __init__(self, shares: Mapping[str, Fraction]) -> None:
        heap: list[tuple[Fraction, str, _Node | str]] = sorted((share, name, name) for name, share in shares.items())
        while len(heap) > 1:
            (light, name, left), (heavy, _, right) = heapq.heappop(heap), heapq.heappop(heap)
            node = _Node(left, right, (light / (light + heavy)).limit_denominator(_LARGEST_DENOMINATOR))
            heapq.heappush(heap, (light + heavy, name, node))
        self._root = heap[0][2]

    def draws(self, start: int, count: int) -> Iterator[Draws]:
        """Yields each source's part in the `count` examples from position `start` on."""
        pending = [(self._root, start, np.arange(count))]
        while pending:
            node, earlier, places = pending.pop()
            if isinstance(node, str):
                yield Draws(node, earlier, places)
                continue
            numerator, denominator = node.share_of_left.as_integer_ratio()
            earlier_left, remainder = divmod(earlier * numerator + denominator // 2, denominator)
            is_left = np.diff((remainder + np.arange(len(places) + 1) * numerator) // denominator).astype(bool)
            pending += [
                (node.left, earlier_left, places[is_left]),
                (node.right, earlier - earlier_left, places[~is_left]),
            ]

    def most_draws(self, count: int) -> Iterator[tuple[str, int]]:
        """Yields each source with the most examples that it gives to any stretch of `count`."""
        pending = [(self._root, count)]
        while pending:
            node, most = pending.pop()
            if isinstance(node, str):
                yield node, most
            else:
                share = node.share_of_left
                pending += [(node.left, math.ceil(most * share)), (node.right, math.ceil(most * (1 - share)))]
