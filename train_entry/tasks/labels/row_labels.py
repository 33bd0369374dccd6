"""The spec of a task whose labels belong to a table's rows, one for each or any number. It imports no torch."""

from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import KeyProblem
from train_entry.data.labels import LabelSet, read_label_names
from train_entry.data.labels.multi_label import labels_in_cell, labels_in_columns
from train_entry.data.streams import Examples
from train_entry.data.tables import Row, check_are_distinct, label_of
from train_entry.errors import InputError
from train_entry.tasks.base import Splits
from train_entry.tasks.labels.labelled import LabelledSpec


class RowLabelsSpec(LabelledSpec):
    """The spec of a task whose `data` section has `RowLabelKeys`."""

    def label_columns(self) -> list[str]:
        """Returns the columns that hold the labels. There are none if this experiment has no labels."""
        raise NotImplementedError

    @property
    def is_multi_label(self) -> bool:
        return bool(self.data_keys.multi_label)

    def label_column(self) -> str | None:
        return next(iter(self.label_columns()), None)

    def label_metric_modes(self) -> dict[str, Mode]:
        names = ("micro_f1", "macro_f1", "accuracy") if self.is_multi_label else ("accuracy", "f1", "mcc")
        return dict.fromkeys(names, "max")

    def check_label_keys(self, key: str) -> None:
        """`key` is the one that names the columns."""
        check_are_distinct(key, self.label_columns())
        if len(self.label_columns()) > 1 and not self.is_multi_label:
            raise KeyProblem(
                key, "one label a row takes one column. For a column for each label, set data.multi_label."
            )
        if self.is_multi_label and self.experiment.distill:
            raise KeyProblem("distill", "a student learns one label a row. Remove this, or data.multi_label.")

    def labels_of(self, row: Row) -> Any:
        """Returns a row's label or, with `data.multi_label`, a list of them."""
        columns = self.label_columns()
        if not self.is_multi_label:
            return label_of(row, columns[0])
        if len(columns) > 1:
            return labels_in_columns(row, columns)
        return labels_in_cell(row, columns[0], self.data_keys.label_separator)

    def splits(self) -> Splits:
        splits = super().splits()
        for examples in filter(None, (splits.train, splits.val)):
            self.check_can_be_scored(examples)
        return splits

    def check_can_be_scored(self, examples: Examples) -> None:
        if self.is_multi_label and not self.as_stream(examples).survey.labels:
            raise InputError(
                f"No row has a label in {self.label_column()}. Check that the key names the right column. "
                "If the labels are withheld, use `podtrain predict`."
            )

    def label_set(self, examples: Examples, as_written: bool = False) -> LabelSet:
        survey, columns = self.as_stream(examples).survey, self.label_columns()
        if len(columns) < 2:
            return super().label_set(examples, as_written)
        names = columns if self.data_keys.label_names is None else read_label_names(self.data_keys)
        if len(names) != len(columns):
            raise InputError(f"data.label_names: give one name for each of the {len(columns)} columns of labels.")
        return LabelSet.with_stored_names(survey.labels, names)
