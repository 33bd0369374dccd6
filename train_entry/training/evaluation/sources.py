"""Scores a split, and each of its sources by itself as `<metric>/<source>`. Each example goes through the model once.

No batch has examples of two sources. A task's statistics add up, so those of the sources also give the whole split's.
"""

import itertools
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

from train_entry.config.mixture import NO_SOURCE
from train_entry.console import quietly
from train_entry.data.mixing.streams import by_source, map_sources
from train_entry.data.streams import Examples
from train_entry.errors import InputError, quoted
from train_entry.scorers.metrics import ScorerRows
from train_entry.tasks.base import Task, encode_split
from train_entry.training.evaluation.scoring import Evaluator, Totals, merge_totals


@dataclass(frozen=True)
class Part:
    """One source's encoded examples, which are all of `data` or those at `indices`, with the rows for scorers."""

    data: Any
    rows: ScorerRows
    indices: np.ndarray | None = None


@dataclass(frozen=True)
class ScoredSplit:
    """A split's `parts` by source. Data that is no mixture has one, under `NO_SOURCE`."""

    evaluator: Evaluator
    parts: Mapping[str, Part]

    @classmethod
    def encode(cls, evaluator: Evaluator, task: Task, examples: Examples) -> Self:
        """Encodes each source by itself, so that it gets the masks and samples that it would alone. A collective."""
        encoded = map_sources(examples, lambda _, own: encode_split(task, own, training=False))
        return cls.of_encoded(evaluator, encoded, examples)

    @classmethod
    def of_encoded(cls, evaluator: Evaluator, encoded: Mapping[str, Any], examples: Examples) -> Self:
        """`encoded` has the data of each source of `examples`."""
        rows = {name: evaluator.scorer_rows(encoded[name], own) for name, own in by_source(examples).items()}
        # A scorer that takes one source's column gets None for it in the others.
        columns = list(dict.fromkeys(column for each in rows.values() for column in each.columns))
        return cls(evaluator, {name: Part(encoded[name], replace(rows[name], columns=columns)) for name in rows})

    @classmethod
    def of_training(cls, evaluator: Evaluator, data: Any, examples: Examples, sizes: Mapping[str, int]) -> Self:
        """`data` has the sources end to end, and `sizes` says how many examples each has. No mixture has none."""
        rows, bounds = evaluator.scorer_rows(data, examples), itertools.accumulate(sizes.values(), initial=0)
        ranges = zip(sizes, itertools.pairwise(bounds), strict=True)
        parts = {name: Part(data, rows, np.arange(start, end)) for name, (start, end) in ranges}
        return cls(evaluator, parts or {NO_SOURCE: Part(data, rows)})

    def __len__(self) -> int:
        return sum(len(part.data if part.indices is None else part.indices) for part in self.parts.values())

    @property
    def scorer_rows(self) -> ScorerRows:
        """The rows of all sources, to try the scorers on."""
        rows = (row for part in self.parts.values() for row in part.rows.by_index.values())
        return ScorerRows.of(dict(enumerate(rows)))

    def scores(self) -> dict[str, float]:
        """Returns the losses, the task's metrics and those of the scorers."""
        return self.scores_and_totals()[0]

    def scores_and_totals(self) -> tuple[dict[str, float], Totals]:
        """Returns the scores, and what was measured of the whole split."""
        measure = self.evaluator.totals
        found = self._joined({name: measure(part.data, part.indices, part.rows) for name, part in self.parts.items()})
        self.evaluator.scorers.warn_of_undefined(found[0])
        return found

    def bootstrap(self) -> tuple[dict[str, float], list[dict[str, float]]]:
        """Returns the scores, and those on resamples within each source that are the same for every model."""
        measured = [self.evaluator.bootstrap(part.data, part.rows) for part in self.parts.values()]
        wholes, resamples = zip(*measured, strict=True)
        samples = [self._joined(dict(zip(self.parts, each, strict=True)))[0] for each in zip(*resamples, strict=True)]
        return self._joined(dict(zip(self.parts, wholes, strict=True)))[0], samples

    def _joined(self, totals: Mapping[str, Totals]) -> tuple[dict[str, float], Totals]:
        """Returns the scores of the whole and of each source, and the whole's totals."""
        with quietly():  # what a task remarks on, it says again for the whole
            of_sources = {
                f"{metric}/{name}": value
                for name, own in totals.items()
                if name != NO_SOURCE
                for metric, value in self.evaluator.scores(own).items()
            }
        whole: Totals = ({}, {}, {})
        for own in totals.values():
            merge_totals(whole, own)
        scores = self.evaluator.scores(whole)
        if taken := scores.keys() & of_sources.keys():
            raise InputError(f"data.sources: the task has a metric {quoted(min(taken))} of its own. Rename the source.")
        return scores | of_sources, whole
