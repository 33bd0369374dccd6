"""Plans the batches of a mixture. They are consecutive stretches of one endless sequence of examples.

Each source goes through its rows in passes of its own, which ignore the epochs. An epoch is a stretch of as many
examples as the sources have together, and any one is planned without those before it.
"""

import itertools
import math
from collections.abc import Mapping
from fractions import Fraction

import numpy as np

from train_entry.config.experiment import Experiment
from train_entry.config.loop import DataSection, Train
from train_entry.data.mixing.interleaving import Interleaving
from train_entry.data.plan import BatchPlan, Epoch
from train_entry.errors import InputError
from train_entry.randomness import permutation, seed_for, uniform

_MOST_IN_GROUP = 16
_QUANTILES = (0, 0.5, 0.75, 0.9, 0.97, 0.99, 1)


def batch_plan(
    experiment: Experiment, count: int, lengths: np.ndarray | None, sizes: Mapping[str, int] | None
) -> BatchPlan:
    """Returns a run's plan. For a mixture, `sizes` says how many of the `count` examples each source has."""
    if not sizes:
        return BatchPlan(experiment.train, experiment.seed, count, lengths)
    return MixedPlan(experiment.train, experiment.seed, sizes, shares_of(experiment.data, sizes), lengths)


def shares_of(data: DataSection, sizes: Mapping[str, int]) -> dict[str, Fraction]:
    """Returns the share of each source that trains. A missing weight is 1 or, if all are missing, the source's size."""
    for name in (name for name, size in sizes.items() if not size):
        raise InputError(f"data.sources.{name}: none of its rows has anything to train on. Check data.max_length.")
    given = {name: data.named_sources[name].weight for name in sizes}
    # By their decimal digits, so that 0.3 to 0.1 is exactly 3 to 1.
    weights = {
        name: Fraction(str(weight or 1) if any(given.values()) else sizes[name]) for name, weight in given.items()
    }
    return {name: weight / sum(weights.values()) for name, weight in weights.items()}


class MixedPlan(BatchPlan):
    """The plan for sources whose examples lie end to end, in the order of `sizes`.

    With `train.max_tokens`, batches are not made of similar lengths, since each would then come from one source.
    """

    def __init__(
        self,
        train: Train,
        seed: int,
        sizes: Mapping[str, int],
        shares: Mapping[str, Fraction],
        lengths: np.ndarray | None,
    ) -> None:
        self.shares = shares
        self._interleaving = Interleaving(shares)
        self._passes = {}
        for (name, size), start in zip(sizes.items(), itertools.accumulate(sizes.values(), initial=0), strict=False):
            own_lengths = lengths[start : start + size] if train.max_tokens and lengths is not None else None
            own_seed = seed_for(seed, "source", name) if train.shuffle else None
            self._passes[name] = _Passes(range(start, start + size), own_seed, own_lengths)
        super().__init__(train, seed, sum(sizes.values()), lengths)
        self.is_grouped_by_length = False

    def _steps_by_tokens(self, lengths: np.ndarray, max_tokens: int) -> int:
        """Returns a number of steps that is enough for every epoch, whichever rows fall into it.

        A full batch and the example after it have over `max_tokens`. So for any `threshold`, they cost over
        `max_tokens - threshold` if an example costs its length, and once more what that has above the threshold.
        """
        most_draws = dict(self._interleaving.most_draws(self.count))

        def bound(threshold: int) -> int:
            cost = sum(self._passes[name].highest_cost(count, threshold) for name, count in most_draws.items())
            return cost // (max_tokens + 1 - threshold) + 1

        thresholds = set(np.quantile(lengths, _QUANTILES, method="lower").tolist())
        return min(math.ceil(self.count / (max_tokens // max(1, *thresholds))), *map(bound, thresholds))

    def _plan_epoch(self, number: int) -> Epoch:
        examples: np.ndarray = np.empty(self.count, np.int32 if self.count < 2**31 else np.int64)
        for draws in self._interleaving.draws(number * self.count, self.count):
            examples[draws.places] = self._passes[draws.source].rows(draws.earlier, len(draws.places))
        if self.max_tokens and self.lengths is not None:
            bounds = _even_bounds(self.lengths[examples], self.steps_per_epoch, self.max_tokens)
        else:
            bounds = self._bounds
        return Epoch(examples, bounds, np.arange(self.steps_per_epoch))


class _Passes:
    """One source's rows, again and again. Each pass has them all, in an order of its own unless `seed` is None.

    With `lengths`, each place in a pass keeps to one small group of rows of nearly equal length. The tokens in any
    stretch then have a close bound.
    """

    def __init__(self, rows: range, seed: int | None, lengths: np.ndarray | None) -> None:
        self._rows, self._seed, self._longest_at = rows, seed, lengths
        self._by_length: np.ndarray | None = None
        if lengths is not None and seed is not None:
            self._by_length = np.argsort(lengths, kind="stable")
            self._group_size = size = min(_MOST_IN_GROUP, max(2, math.isqrt(len(rows))))
            self._rank_at = permutation(len(rows), seed, "lengths")
            last_of_group = np.minimum(self._rank_at // size * size + size, len(rows)) - 1
            self._longest_at = lengths[self._by_length[last_of_group]]

    def rows(self, earlier: int, count: int) -> np.ndarray:
        """Returns the `count` rows that follow so many `earlier` ones."""
        size = len(self._rows)
        skipped = earlier % size
        if self._seed is None:
            return self._rows.start + (skipped + np.arange(count)) % size
        counters = np.arange(earlier - skipped, math.ceil(Fraction(earlier + count, size)) * size)
        keys = uniform(counters, self._seed).reshape(-1, size)
        if self._by_length is None:
            passes = np.argsort(keys, kind="stable")
        else:
            ranks = np.argsort(keys + 2 * (np.arange(size) // self._group_size), kind="stable")
            passes = self._by_length[ranks[:, self._rank_at]]
        return self._rows.start + passes.reshape(-1)[skipped : skipped + count]

    def highest_cost(self, count: int, threshold: int) -> int:
        """Returns a bound on the tokens of any `count` consecutive rows, with those above `threshold` counted twice."""
        assert self._longest_at is not None
        costs = self._longest_at + np.maximum(self._longest_at, threshold).astype(np.int64) - threshold
        passes, rest = divmod(count, len(costs))
        sums = np.concatenate([[0], costs, costs[:rest]]).cumsum()
        return int(passes * sums[len(costs)] + (sums[rest:] - sums[: len(sums) - rest]).max())


def _even_bounds(lengths: np.ndarray, steps: int, max_tokens: int) -> np.ndarray:
    """Returns where to cut `lengths` into exactly `steps` batches of similar tokens, none empty or over the limit."""
    before, count = np.append(0, lengths.cumsum(dtype=np.int64)), len(lengths)
    earliest = [count]  # for the cuts from the last backwards, so that the rest still fits in the steps that are left
    for _ in range(steps - 1):
        earliest.append(int(before.searchsorted(before[earliest[-1]] - max_tokens)))
    bounds = [0]
    for even in before.searchsorted(before[-1] * (np.arange(1, steps + 1) / steps)).tolist():
        latest = int(before.searchsorted(before[bounds[-1]] + max_tokens, side="right")) - 1
        bounds.append(min(max(even, earliest.pop(), bounds[-1] + 1), latest, count - (steps - len(bounds))))
    return np.array(bounds)
