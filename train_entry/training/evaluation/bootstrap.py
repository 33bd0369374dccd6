"""Scores a model on resamples of a split, which are the same for every model, so that differences are paired.

The examples are dealt into groups at random, and the groups are resampled. A task's statistics add up, so that serves
every metric, and each example goes through the model once.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from train_entry.randomness import permutation, uniform
from train_entry.tasks.base import Statistics

GROUPS = 256
RESAMPLES = 1000


def example_groups(count: int) -> list[np.ndarray]:
    """Returns the indices in each group. A split of up to `GROUPS` examples has one in each."""
    return np.array_split(permutation(count, "bootstrap groups").astype(np.int64), min(count, GROUPS))


def resampled(groups: Sequence[Statistics]) -> Iterator[Statistics]:
    """Yields the total of each resample of the groups' statistics."""
    draws = (uniform(np.arange(RESAMPLES * len(groups)), 0) * len(groups)).astype(np.int64).reshape(RESAMPLES, -1)
    repeats = np.stack([np.bincount(row, minlength=len(groups)) for row in draws])
    names = list(dict.fromkeys(name for group in groups for name in group))
    totals = [_totals([group.get(name) for group in groups], repeats) for name in names]
    for _ in range(RESAMPLES):
        yield {name: next(each) for name, each in zip(names, totals, strict=True)}


def _totals(values: list[Any], repeats: np.ndarray) -> Iterator[Any]:
    """Yields the sum of the values for each row of `repeats`, which says how often each counts."""
    repeats = repeats[:, [value is not None for value in values]]
    values = [value for value in values if value is not None]
    if isinstance(values[0], Counter):
        places = {key: place for place, key in enumerate(dict.fromkeys(itertools.chain.from_iterable(values)))}
        keys, counts = list(places), np.zeros((len(values), len(places)))
        for row, counter in zip(counts, values, strict=True):
            row[[places[key] for key in counter]] = list(counter.values())
        for total in repeats @ counts:
            yield Counter({keys[place]: total[place].item() for place in np.flatnonzero(total).tolist()})
    elif isinstance(values[0], list):
        for row in repeats.tolist():
            yield list(itertools.chain.from_iterable(value * times for value, times in zip(values, row, strict=True)))
    else:
        stacked = np.array(values)
        stacked = stacked.astype(np.float64) if stacked.dtype == object else stacked
        for row in repeats:
            total = np.tensordot(row, stacked, 1)
            yield total if total.ndim else total.item()
