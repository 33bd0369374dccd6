"""Reads one example from each row of a table, for classification, regression and the probe. It imports no torch."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from train_entry.config.section import DataPath
from train_entry.data.labels.keys import without_unlabelled
from train_entry.data.labels.multi_label import labels_in_cell, labels_in_columns
from train_entry.data.tables.cells import Numbers, label_of, text_of
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import ColumnName, Row, TableData
from train_entry.data.tables.totals import Totals, checked_for_totals
from train_entry.models.config import MaxLength
from train_entry.tasks.given import given_row


class TextData(TableData):
    """The `data` keys that name a column of texts, and perhaps a second one."""

    text: ColumnName = "text"
    text_pair: ColumnName | None = None
    max_length: MaxLength | None = None


@dataclass(slots=True)
class RowExample:
    """A text, a pair of texts or numeric features, with labels or target numbers if its row has them."""

    row: Row
    text: str = ""
    pair: str | None = None
    features: Sequence[float] = ()
    labels: Sequence[str | None] = (None,)
    """One label or, with `data.multi_label`, any number of them."""
    targets: Sequence[float] = ()

    @property
    def texts(self) -> list[str]:
        return [self.text] if self.pair is None else [self.text, self.pair]

    @property
    def size(self) -> int:
        """The number of characters or features."""
        return len(self.text) + len(self.pair or self.features)

    def as_dict(self) -> dict[str, Any]:
        """Returns the input and any target numbers."""
        texts = dict(zip(("text", "text_pair"), self.texts, strict=False))
        inputs: dict[str, Any] = {"features": self.features} if self.features else texts
        return inputs | ({"targets": self.targets} if self.targets else {})


def read_examples(
    path: DataPath, keys: Any, targets: list[str], labelled: bool, *, are_labels: bool
) -> Iterator[RowExample]:
    """Yields the examples of a table. The columns `targets` hold labels or, unless `are_labels`, numbers."""
    texts, features = _input_columns(keys)

    def rows() -> Iterator[Row]:
        table = read_table(path, keys, features or texts, targets, labelled)
        return without_unlabelled(table, targets if are_labels else targets[:1], keys)

    numeric_targets = targets if labelled and not are_labels else []
    numbers, totals = Numbers(keys.decimal, features + numeric_targets, rows), Totals(texts)
    for row in checked_for_totals(rows(), targets[0]) if are_labels else rows():
        example = _unlabelled_example(row, keys, features, numbers)
        if row.is_labelled and are_labels:
            example.labels = _labels_in(row, keys, targets)
        elif row.is_labelled:
            example.targets = numbers.of(row, targets)
            totals.add(row, example.targets)
        yield example
    totals.end_file()


def given_example(value: Any, number: int, keys: Any) -> RowExample:
    """Returns the example for item `number` of a list that a program has given."""
    if isinstance(value, RowExample):
        return value
    texts, features = _input_columns(keys)
    row = given_row(value, features or texts, number)
    return _unlabelled_example(row, keys, features, Numbers(keys.decimal, features, lambda: [row]))


def _input_columns(keys: Any) -> tuple[list[str], list[str]]:
    """Returns the columns of texts and those of features. One of the two lists is empty."""
    return [column for column in (keys.text, keys.text_pair) if column], getattr(keys, "features", None) or []


def _unlabelled_example(row: Row, keys: Any, features: list[str], numbers: Numbers) -> RowExample:
    if features:
        return RowExample(row, features=numbers.of(row, features))
    return RowExample(row, text_of(row, keys.text), text_of(row, keys.text_pair) if keys.text_pair else None)


def _labels_in(row: Row, keys: Any, columns: list[str]) -> list[str]:
    if not keys.multi_label:
        return [label_of(row, columns[0])]
    if len(columns) > 1:
        return labels_in_columns(row, columns)
    return labels_in_cell(row, columns[0], keys.label_separator)
