"""Finds how many tokens the micro-batches of a batch plan hold, which decides their memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from train_entry.data.plan import BatchPlan

# The search for the heaviest batches reads the first epoch, and further ones up to these limits.
_MOST_SEARCHED_EPOCHS = 32
_MOST_SEARCHED_EXAMPLES = 1 << 22


@dataclass(frozen=True, eq=False)
class Load:
    """The lengths of a micro-batch's examples, longest first, which decide its memory."""

    lengths: np.ndarray

    @property
    def longest(self) -> int:
        return int(self.lengths.max(initial=0))

    @property
    def tokens(self) -> int:
        return int(self.lengths.sum())

    @property
    def pairs(self) -> int:
        """The pairs of tokens that attention compares."""
        return int((self.lengths**2).sum())

    def at_most(self, tokens: int) -> "Load":
        """Returns the longest examples, and a part of the next, so that there are no more than `tokens`."""
        lengths = np.diff(np.minimum(self.lengths.cumsum(), tokens), prepend=0)
        return Load(lengths[: max(1, np.count_nonzero(lengths))])

    def padded(self, max_padding: float) -> "Load":
        """Returns the load when each of the `group_starts` pads its group to its own length."""
        starts = group_starts(self.lengths, max_padding)
        return Load(np.repeat(self.lengths[starts], np.diff([*starts, len(self.lengths)])))


def group_starts(descending: np.ndarray, max_padding: float) -> list[int]:
    """Returns where the groups of sorted lengths begin, so that none has more than `max_padding` padded positions."""
    lengths, starts, padding = descending.tolist(), [0], 0
    for index, length in enumerate(lengths):
        padding += lengths[starts[-1]] - length
        if padding > max_padding:
            starts.append(index)
            padding = 0
    return starts


class PlanLoads:
    """The loads of a plan's micro-batches, for any `count` of them in a step. The run's length plays no part."""

    def __init__(self, plan: BatchPlan) -> None:
        assert plan.lengths is not None
        self.largest_batch = int(np.diff(plan.bounds).max())
        self._plan = plan
        self._lengths = plan.lengths
        self._longest = int(plan.lengths.max())

    def usual(self, count: int) -> Load:
        """Returns a micro-batch of the mean size, with the longest example and others of the mean length."""
        total = int(self._lengths.sum(dtype=np.int64))
        mean = math.ceil(total / self._plan.count)
        others = max(0, total // (self._plan.steps_per_epoch * count) - self._longest) // max(1, mean)
        return Load(np.array([self._longest, *[mean] * others]))

    def bound(self, count: int) -> Load:
        """Returns a quick bound on `heaviest`, in which every example is as long as the longest."""
        return Load(np.full(math.ceil(self.largest_batch / count), self._longest))

    def heaviest(self, count: int) -> Load:
        """Returns a load that outweighs every micro-batch of the first epochs, and by little."""
        if not self._plan.by_tokens:
            return Load(self._heaviest_batch[::count])  # each round of the deal gives a micro-batch one example
        examples = -(-np.diff(self._plan.bounds) // count)
        return self.bound(count).at_most(int((examples * self._longest_of_batches).max()))

    @functools.cached_property
    def _longest_of_batches(self) -> np.ndarray:
        """The first length in each batch of a plan by tokens, which is the same in every epoch."""
        return self._lengths[self._plan.order(0)[0][self._plan.bounds[:-1]]].astype(np.int64)

    @functools.cached_property
    def _heaviest_batch(self) -> np.ndarray:
        """The lengths of a batch that outweighs all others: its n-th longest example is the longest that any has."""
        heaviest = np.zeros(self.largest_batch, np.int64)
        for batches in self._searched_batches():
            heaviest = np.maximum(heaviest, np.sort(batches).max(0))
        return heaviest[::-1]

    def _searched_batches(self) -> Iterator[np.ndarray]:
        """Yields the lengths in the first epochs' batches, in blocks of (steps, examples)."""
        plan, size = self._plan, self.largest_batch
        epochs = min(_MOST_SEARCHED_EPOCHS, _MOST_SEARCHED_EXAMPLES // plan.count) if plan.shuffle else 1
        block = size * math.ceil(_MOST_SEARCHED_EXAMPLES / size)
        for epoch in reversed(range(max(1, epochs))):  # the plan keeps the last order, which the first step needs
            examples, _ = plan.order(epoch)
            for start in range(0, plan.count, block):
                lengths = self._lengths[examples[start : start + block]]
                yield np.pad(lengths, (0, -len(lengths) % size)).reshape(-1, size)
