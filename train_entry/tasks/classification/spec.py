"""The classification task's keys and data."""

from collections.abc import Iterator
from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.labels.keys import RowLabelKeys
from train_entry.data.streams import Examples
from train_entry.data.tables.rows import ColumnName, Columns
from train_entry.models.config import LabellingModel
from train_entry.tasks.labels.reading import check_has_labels, check_label_keys, check_labels, label_metric_modes
from train_entry.tasks.row_examples import RowExample, TextData, given_example, read_examples
from train_entry.tasks.specs import Splits, TransformerSpec


class ClassificationData(RowLabelKeys, TextData):
    label: ColumnName | Columns = "label"
    """The column of the labels or, with `multi_label`, a list of columns that each hold 0 or 1 for one label."""


class ClassificationSpec(TransformerSpec):
    """The keys, metrics and tables of text classification."""

    Model = LabellingModel
    Data = ClassificationData
    can_distill = True
    takes_scorers = True
    data_keys: ClassificationData

    def metrics(self) -> dict[str, Mode]:
        return label_metric_modes(self.data_keys.multi_label)

    def check(self) -> None:
        check_label_keys(self, "data.label")
        super().check()

    def label_columns(self) -> list[str]:
        label = self.data_keys.label
        return [label] if isinstance(label, str) else label

    def stream(self, path: DataPath, labelled: bool) -> Iterator[RowExample]:
        return read_examples(path, self.data_keys, self.label_columns(), labelled, are_labels=True)

    def example_of(self, value: Any, number: int) -> RowExample:
        return given_example(value, number, self.data_keys)

    def splits(self) -> Splits:
        splits = super().splits()
        check_labels(self, splits)
        return splits

    def check_can_be_scored(self, examples: Examples) -> None:
        check_has_labels(self, examples)
