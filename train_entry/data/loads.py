"""Finds how many tokens the micro-batches of a batch plan hold, which decides their memory."""

import functools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from train_entry.data.plan import BatchPlan, deal

# The search for the heaviest batches reads the first epoch, and further ones up to these limits.
_MOST_SEARCHED_EPOCHS = 32
_MOST_SEARCHED_EXAMPLES = 1 << 22


@dataclass(frozen=True)
class Load:
    """The sizes of a micro-batch that decide its memory."""

    examples: int
    longest: int
    tokens: int
    pairs: int
    """The pairs of tokens that attention compares, which is the sum of the squared lengths."""
    is_padded: bool = False
    """Whether `tokens` and `pairs` count the padding already."""

    @classmethod
    def of_equal(cls, examples: int, length: int) -> "Load":
        return cls(examples, length, examples * length, examples * length**2)

    def at_most(self, tokens: int) -> "Load":
        """Returns the heaviest part of this load that has no more than `tokens`."""
        return replace(self, tokens=min(self.tokens, tokens), pairs=min(self.pairs, tokens * self.longest))

    def padded(self, group_padding: float) -> "Load":
        """Returns a bound on the load when it is padded in groups by length, with so much padding in each at most."""
        if self.is_padded:
            return self
        whole = Load.of_equal(self.examples, self.longest)
        # A group's padding is also below its size times its range of lengths. Cauchy-Schwarz gives the sum.
        padding = math.ceil(min(whole.tokens - self.tokens, math.sqrt(min(group_padding, whole.tokens) * whole.tokens)))
        pairs = min(whole.pairs, self.pairs + 2 * padding * self.longest)
        return Load(self.examples, self.longest, self.tokens + padding, pairs, is_padded=True)


class PlanLoads:
    """The loads of a plan's micro-batches, for any `count` of them in a step. The run's length plays no part."""

    def __init__(self, plan: BatchPlan) -> None:
        assert plan.lengths is not None
        self.largest_batch = int(np.diff(plan.bounds).max())
        self._plan = plan
        self._lengths = plan.lengths
        self._longest = int(plan.lengths.max())

    def usual(self, count: int) -> Load:
        """Returns a load that some micro-batch reaches: the mean one, or else the longest example alone."""
        parts = self._plan.steps_per_epoch * count
        examples = math.ceil(self._plan.count / parts)
        tokens = max(self._longest, int(self._lengths.sum(dtype=np.int64)) // parts)
        return Load(examples, self._longest, tokens, max(self._longest**2, tokens**2 // examples), is_padded=True)

    def bound(self, count: int) -> Load:
        """Returns a quick bound on `heaviest`, in which every example is as long as the longest."""
        return Load.of_equal(math.ceil(self.largest_batch / count), self._longest)

    def heaviest(self, count: int) -> Load:
        """Returns a close bound on every micro-batch of the first epochs."""
        if self._plan.by_tokens:
            sizes, longest = -(-np.diff(self._plan.bounds) // count), self._longest_of_batches
            examples, tokens, pairs = (int((sizes * longest**power).max()) for power in range(3))
            return Load(examples, self._longest, tokens, pairs, is_padded=True)
        dealt_to = deal(self.largest_batch, count)
        examples, tokens, pairs = (int(np.bincount(dealt_to, self._heaviest_batch**power).max()) for power in range(3))
        return Load(examples, self._longest, tokens, pairs)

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
