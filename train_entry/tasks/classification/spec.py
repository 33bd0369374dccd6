"""The classification task's keys and data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.labels.keys import RowLabelKeys, without_unlabelled
from train_entry.data.streams import Examples
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import ColumnName, Columns, Row
from train_entry.data.tables.totals import checked_for_totals
from train_entry.models.config import LabellingModel
from train_entry.tasks.base import Splits, StreamingSpec
from train_entry.tasks.given import given_row
from train_entry.tasks.labels.reading import (
    check_has_labels,
    check_label_keys,
    check_labels,
    label_metric_modes,
    labels_in_row,
)
from train_entry.tasks.transformer.keys import TRANSFORMER_DEFAULTS, check_transformer_keys
from train_entry.tasks.transformer.text_rows import TextData, TextExample


class ClassificationData(RowLabelKeys, TextData):
    label: ColumnName | Columns = "label"
    """The column of the labels or, with `multi_label`, a list of columns that each hold 0 or 1 for one label."""


@dataclass(slots=True)
class Example(TextExample):
    label: str | list[str] | None
    """A list with `data.multi_label`."""


class ClassificationSpec(StreamingSpec):
    """The keys, metrics and tables of text classification."""

    Model = LabellingModel
    Data = ClassificationData
    defaults = TRANSFORMER_DEFAULTS
    can_distill = True
    data_keys: ClassificationData

    def metrics(self) -> dict[str, Mode]:
        return label_metric_modes(self.data_keys.multi_label)

    def check(self) -> None:
        check_label_keys(self, "data.label")
        check_transformer_keys(self.experiment)
        super().check()

    def label_columns(self) -> list[str]:
        label = self.data_keys.label
        return [label] if isinstance(label, str) else label

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        config, columns = self.data_keys, self.label_columns()
        rows = read_table(path, config, config.text_columns, columns, labelled)
        return map(self._example, checked_for_totals(without_unlabelled(rows, columns, config), columns[0]))

    def splits(self) -> Splits:
        splits = super().splits()
        check_labels(self, splits)
        return splits

    def check_can_be_scored(self, examples: Examples) -> None:
        check_has_labels(self, examples)

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        return self._example(given_row(value, self.data_keys.text_columns, number))

    def gold(self, example: Example) -> list[str] | list[str | None]:
        return example.label if isinstance(example.label, list) else [example.label]

    def content(self, example: Example) -> list[str | None]:
        return [example.text, example.pair]

    def size(self, example: Example) -> int:
        return example.size

    def sample(self, example: Example) -> dict[str, Any]:
        return example.as_dict()

    def _example(self, row: Row) -> Example:
        label = labels_in_row(row, self.label_columns(), self.data_keys) if row.is_labelled else None
        return Example(row, *self.data_keys.texts_of(row), label)
