"""Makes an example of each row of a table, or of each item of a program's list. It imports no torch."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from train_entry.config.section import DataPath
from train_entry.data.labels.keys import without_unlabelled
from train_entry.data.labels.multi_label import labels_in_cell, labels_in_columns
from train_entry.data.tables.cells import Numbers, label_of, text_of
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import ColumnName, Row, TableData
from train_entry.data.tables.totals import Totals, checked_for_totals
from train_entry.errors import InputError, listed, quoted
from train_entry.models.config import MaxLength

_SURROGATE = re.compile("[\ud800-\udfff]")


class TextData(TableData):
    """The `data` keys that name a column of texts, and perhaps a second one."""

    shape_keys: ClassVar[tuple[str, ...]] = ("text_pair",)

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
    def model_input(self) -> Any:
        """The text, or else a list of both texts or of the features."""
        return list(self.features) or (self.text if self.pair is None else self.texts)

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


def given_row(value: Any, columns: Sequence[str], number: int) -> Row:
    """Returns an unlabelled row for item `number` of a list: one cell, or a tuple or list with one for each column."""
    cells = value.tolist() if hasattr(value, "tolist") else value
    cells = cells if isinstance(cells, list | tuple) else [cells]
    if len(cells) != len(columns):
        raise InputError(f"Item {number} of the list is {quoted(value)}, and must have a value for {listed(columns)}.")
    if any(isinstance(cell, str) and _SURROGATE.search(cell) for cell in cells):
        raise InputError(f"Item {number} of the list has half of a character, such as \\ud83d. Mend or remove it.")
    names = {column: column for column in columns}
    return Row("the list", number, dict(zip(columns, cells, strict=True)), names, is_labelled=False)
