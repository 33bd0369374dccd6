"""The metrics of `validation.scorers`, from statistics that add up exactly over batches."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.importing import function_digest
from train_entry.scorers.calling import Completion, ScorerRow
from train_entry.scorers.finding import import_scorer

COMPLETIONS = "scorers' completions"
"""The key under which a task's statistics hold what it has generated: a `Completion` for each index of `ScorerRows`."""

_SUM, _COUNT = "scorer's sum/", "scorer's count/"
_TRIED_ROWS = 4
_SEARCHED_ROWS = 64


@dataclass(frozen=True)
class ScorerRows:
    """The rows of a split that scorers get, by their indices in its encoded data."""

    by_index: Mapping[int, ScorerRow] = field(default_factory=dict)
    columns: Sequence[str] = ()
    """The columns of all the rows, so that a function gets the same arguments in any batch."""

    @classmethod
    def of(cls, by_index: Mapping[int, ScorerRow]) -> "ScorerRows":
        return cls(by_index, list(dict.fromkeys(column for each in by_index.values() for column in each.row.cells)))


NO_ROWS = ScorerRows()


class Scorers:
    """An experiment's scorers. Making them imports their modules."""

    def __init__(self, experiment: Experiment) -> None:
        self._validation = experiment.validation
        self._functions = {name: import_scorer(experiment, name) for name in self._validation.scorers or ()}
        choosing = self._functions.get(self._validation.choosing_scorer or "")
        self.digest = function_digest(choosing.path, choosing.function) if choosing else None
        """A digest of the scorer that chooses the best model, from its files as they are at its import."""

    def __bool__(self) -> bool:
        return bool(self._functions)

    def statistics(self, rows: ScorerRows, completions: Mapping[int, Completion]) -> dict[str, Any]:
        """Calls each function on the completions of a batch, and returns what `scores` needs."""
        own_rows = [rows.by_index[index] for index in completions]
        statistics: dict[str, Any] = {}
        for name, function in self._functions.items() if completions else ():
            values = function(own_rows, list(completions.values()), rows.columns)
            # A sum of floats would depend on how the rows were batched.
            if numbers := [Fraction(value) for value in values if value is not None]:
                statistics |= {_SUM + name: sum(numbers), _COUNT + name: len(numbers)}
        return statistics

    def scores(self, statistics: Mapping[str, Any]) -> dict[str, float]:
        """Returns each scorer's mean over the rows that got a number. It is NaN if none did."""
        counts = {name: statistics.get(_COUNT + name) for name in self._functions}
        return {name: float(statistics[_SUM + name] / count) if count else math.nan for name, count in counts.items()}

    def others(self, statistics: Mapping[str, Any]) -> dict[str, Any]:
        """Returns the statistics that are the task's own."""
        own = {prefix + name for name in self._functions for prefix in (_SUM, _COUNT)}
        return {key: value for key, value in statistics.items() if key not in own}

    def warn_of_undefined(self, scores: Mapping[str, float]) -> None:
        for name in self._functions:
            if math.isnan(scores[name]):
                log.warning("validation.scorers.%s returned None for every row, so the metric has no value.", name)

    def try_on_references(self, rows: ScorerRows, tokenizer: Any) -> None:
        """Calls each function with a few references for completions, so that a fault shows before any training."""
        sample = _sample(rows)
        if not sample:
            return
        for name, function in self._functions.items():
            batches = itertools.chain([sample], _batches(list(rows.by_index.values())))
            results = (function(batch, [_perfect(row, tokenizer) for row in batch], rows.columns) for batch in batches)
            has_number = any(value is not None for values in results for value in values)
            if sample[0].is_chat or isinstance(sample[0].reference, str):
                try:
                    has_number |= function(sample[:1], [_generated("", None)], rows.columns) != [None]
                except InputError as error:
                    log.warning("%s That was on an empty completion. If the model writes one, the run stops.", error)
            if not has_number:
                problem = f"validation.scorers.{name} returned None for the reference of every row"
                if name == self._validation.choosing_scorer:
                    raise InputError(f"{problem}, so it cannot choose the best model. Return a number for some rows.")
                log.warning("%s.", problem)


def _sample(rows: ScorerRows) -> list[ScorerRow]:
    """Returns the first few rows of each layout, of which a mixture of sources may have several."""
    by_layout: dict[Any, list[ScorerRow]] = defaultdict(list)
    for each in rows.by_index.values():
        by_layout[each.is_chat, frozenset(each.row.cells)].append(each)
    return [each for alike in by_layout.values() for each in alike[:_TRIED_ROWS]][:_SEARCHED_ROWS]


def _batches(rows: list[ScorerRow]) -> Iterator[list[ScorerRow]]:
    return (rows[start : start + _SEARCHED_ROWS] for start in range(0, len(rows), _SEARCHED_ROWS))


def _perfect(row: ScorerRow, tokenizer: Any) -> Completion:
    """Returns the completion of a model that gives the row's reference."""
    if row.is_chat:
        message = row.reference[0]
        return Completion(message["content"], message, _generated(message["content"], tokenizer).ids)
    return _generated(row.reference, tokenizer) if isinstance(row.reference, str) else Completion(row.reference)


def _generated(text: str, tokenizer: Any) -> Completion:
    ids = tokenizer(text, add_special_tokens=False, verbose=False)["input_ids"] if tokenizer else []
    return Completion(text, {"role": "assistant", "content": text}, ids)
