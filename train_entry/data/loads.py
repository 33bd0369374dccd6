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
        self._plan = plan
        self._lengths = plan.lengths
        self._longest = int(plan.lengths.max())

    @functools.cached_property
    def largest_batch(self) -> int:
        """The most examples in a step of the first epochs."""
        if self._plan.max_tokens and not self._plan.is_grouped_by_length:  # then each epoch is cut differently
            return len(self._heaviest_batch)
        return int(np.diff(self._plan.epoch(0).bounds).max())

    def usual(self, count: int) -> Load:
        """Returns a micro-batch of the mean size, with the longest example and others of the mean length."""
        mean = math.ceil(self._tokens / self._plan.count)
        others = max(0, self._tokens // (self._plan.steps_per_epoch * count) - self._longest) // max(1, mean)
        return Load(np.array([self._longest, *[mean] * others]))

    def bound(self, count: int) -> Load:
        """Returns a quick bound on `heaviest`, in which every example is as long as the longest."""
        return self._within_limit(Load(np.full(math.ceil(self.largest_batch / count), self._longest)), count)

    def heaviest(self, count: int) -> Load:
        """Returns a load that outweighs every micro-batch of the first epochs, and by little."""
        if not self._plan.is_grouped_by_length:
            # Each round of the deal gives a micro-batch one example.
            return self._within_limit(Load(self._heaviest_batch[::count]), count)
        epoch = self._plan.epoch(0)  # the first length in each batch is the same in every epoch
        examples, longest = -(-np.diff(epoch.bounds) // count), self._lengths[epoch.examples[epoch.bounds[:-1]]]
        return self.bound(count).at_most(int((examples * longest).max()))

    def _within_limit(self, load: Load, count: int) -> Load:
        """Holds a load to `train.max_tokens`, where that limits the sum of a batch's uneven lengths."""
        limit = self._plan.max_tokens
        if limit is None or self._plan.is_grouped_by_length:
            return load
        return load.at_most(min(limit, limit // count + self._longest))

    @functools.cached_property
    def _tokens(self) -> int:
        """The tokens in the first epoch, which in a mixture has some rows more often than others."""
        return int(self._lengths[self._plan.epoch(0).examples].sum(dtype=np.int64))

    @functools.cached_property
    def _heaviest_batch(self) -> np.ndarray:
        """The lengths of a batch that outweighs all others: its n-th longest example is the longest that any has."""
        each = [np.sort(batches).max(0)[::-1] for batches in self._searched_batches()]
        heaviest = np.zeros(max(map(len, each)), np.int64)
        for lengths in each:
            heaviest[: len(lengths)] = np.maximum(heaviest[: len(lengths)], lengths)
        return heaviest

    def _searched_batches(self) -> Iterator[np.ndarray]:
        """Yields the lengths in the first epochs' batches, in blocks of (steps, examples), padded with zeros."""
        plan = self._plan
        epochs = min(_MOST_SEARCHED_EPOCHS, _MOST_SEARCHED_EXAMPLES // plan.count)
        for number in reversed(range(max(1, epochs))):  # the plan keeps the last epoch, which the first step needs
            epoch = plan.epoch(number)
            width = int(np.diff(epoch.bounds).max())
            block = math.ceil(_MOST_SEARCHED_EXAMPLES / width)
            for first in range(0, plan.steps_per_epoch, block):
                bounds = epoch.bounds[first : first + block + 1]
                lengths = np.zeros((len(bounds) - 1, width), self._lengths.dtype)
                lengths[np.arange(width) < np.diff(bounds)[:, None]] = self._lengths[
                    epoch.examples[bounds[0] : bounds[-1]]
                ]
                yield lengths
