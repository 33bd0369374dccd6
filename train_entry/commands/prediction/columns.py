"""Puts an input's fields beside a prediction's, so that neither replaces the other."""

import functools
from collections.abc import Collection, Iterable
from typing import Any

from train_entry.data.streams import Examples
from train_entry.tasks.base import Task


def free_names(clashing: Iterable[str], taken: Collection[str]) -> dict[str, str]:
    """Returns a new name for each input column: `input_` goes before its own as often as that is taken."""
    renamed: dict[str, str] = {}
    for name in sorted(clashing):
        free = f"input_{name}"
        while free in taken or free in renamed.values():
            free = f"input_{free}"
        renamed[name] = free
    return renamed


class RowMaker:
    """Joins each example's input and its prediction into a row of the output."""

    def __init__(self, task: Task, examples: Examples) -> None:
        self._task = task
        self._examples = examples

    def row(self, example: Any, bare_prediction: dict[str, Any]) -> dict[str, Any]:
        """Returns the example's input and its prediction as one row."""
        prediction, shown = self._task.complete_prediction(example, bare_prediction), self._task.shown(example)
        if clashing := shown.keys() & prediction.keys():
            renamed = free_names(clashing, self._input_columns | prediction.keys())
            shown = {renamed.get(name, name): value for name, value in shown.items()}
        return shown | prediction

    @functools.cached_property
    def _input_columns(self) -> set[str]:
        """The fields of all the input's rows, which may differ, so that a renamed column has one name in every row."""
        return {name for example in self._examples for name in self._task.shown(example)}
