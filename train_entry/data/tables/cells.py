"""Reads a row's cells as text, labels and numbers. A cell of the wrong kind is refused with its line."""

import itertools
import math
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator, Sequence
from decimal import Decimal
from typing import Any

from train_entry.data.reading import without_notes
from train_entry.data.tables.rows import Row
from train_entry.errors import quoted

_LARGEST_FLOAT32 = 3.4e38
_PLAIN = r"[-+]?(\d+|[1-9]\d{{0,2}}([{group} '\u2019]\d{{3}})+|(?=[{mark}]\d))([{mark}]\d*)?([eE][-+]?\d+)?"
_NUMBER = {mark: re.compile(_PLAIN.format(mark=mark, group=group), re.ASCII) for mark, group in (".,", ",.")}


def text_of(row: Row, column: str) -> str:
    """Returns a cell as stripped text. A null is an error, except in a row that is read without labels."""
    value = row[column]
    if type(value) is str:
        return value.strip()
    if not row.is_labelled and (value is None or (isinstance(value, float) and math.isnan(value))):
        return ""  # this is how JSON and Parquet hold an empty cell, and the row still needs its prediction
    if not isinstance(value, str | int | float) or (isinstance(value, float) and not math.isfinite(value)):
        raise row.error(f"{column} must be text, not {'null' if value is None else quoted(value)}.")
    return str(value).strip()


def label_of(row: Row, column: str) -> str:
    """Returns a cell as a label, and refuses one that is empty or cannot be a label."""
    label = as_label(row[column])
    if label is None and isinstance(row[column], float):
        raise row.error(
            f"{column} is the number {row[column]}, and a label is a string or an integer. "
            "For a score, use task: regression with data.targets."
        )
    if label is None and isinstance(row[column], list):
        raise row.error(f"{column} is the list {quoted(row[column])}. For several labels a row, set data.multi_label.")
    if not label:
        problem = "is empty" if label == "" else f"must be a string or an integer, not {quoted(row[column])}"
        raise row.error(f"{column} {problem}. Give the row a label, or remove it.")
    return label


def as_label(value: Any) -> str | None:
    """Returns a label's one spelling, whichever format held it: "" if it is empty, None if it cannot be a label."""
    if type(value) is int or (type(value) is str and value.isascii() and value.isalnum()):
        return str(value)
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if isinstance(value, float):
        return str(int(value)) if value.is_integer() else None
    if not isinstance(value, str | int):
        return None
    label = unicodedata.normalize("NFC", str(value).strip())
    return label[:-2] if label.endswith(".0") and re.fullmatch(r"-?\d+\.0", label) else label


class Numbers:
    """Reads the numbers in streamed rows. Unless `decimal` is given, each file's own numbers show its decimal mark.

    `columns` are all that hold numbers. `reread` gives the rows again, to look ahead for one that settles the mark.
    """

    def __init__(self, decimal: str | None, columns: Sequence[str], reread: Callable[[], Iterable[Row]]) -> None:
        self._decimal = decimal
        self._columns = columns
        self._reread = reread
        self._marks: dict[str, str] = {}
        self._ahead: Iterator[tuple[str, Iterator[Row]]] | None = None

    def of(self, row: Row, columns: Sequence[str]) -> list[float]:
        """Returns the row's cells in `columns` as numbers."""
        mark = self._decimal or self._marks.get(row.file) or self._find_mark(row, columns)
        return [_number(row, column, mark) for column in columns]

    def _find_mark(self, row: Row, columns: Sequence[str]) -> str:
        if not any(isinstance(row[column], str) and not row[column].isdecimal() for column in columns):
            return "."  # either would do
        self._ahead = self._ahead or itertools.groupby(without_notes(self._reread()), lambda each: each.file)
        rows = next((rows for file, rows in self._ahead if file == row.file), iter([row]))
        self._marks[row.file] = _decimal_mark(rows, self._columns)
        return self._marks[row.file]


def _normalised(cell: str) -> str:
    return cell.strip().replace("\u2212", "-").replace("\xa0", " ").replace("\u202f", " ")


def _decimal_mark(rows: Iterable[Row], columns: Sequence[str]) -> str:
    """Returns the mark of the first number that can be read in only one way, or "." if no comma is in doubt."""
    ambiguity = None
    for row in rows:
        for column in columns:
            if isinstance(row[column], str):
                cell = _normalised(row[column])
                fitting = [mark for mark, number in _NUMBER.items() if number.fullmatch(cell)]
                if len(fitting) == 1:
                    return fitting[0]
                if fitting and "," in cell:
                    ambiguity = ambiguity or row.error(
                        f"in {column}, the comma of {quoted(cell)} may mark decimals or thousands. "
                        'Set data.decimal to "," or ".".'
                    )
    if ambiguity:
        raise ambiguity
    return "."


def _number(row: Row, column: str, mark: str) -> float:
    value = row[column]
    if isinstance(value, str) and _NUMBER[mark].fullmatch(cell := _normalised(value)):
        value = float(re.sub(rf"[^-+\deE{mark}]", "", cell).replace(",", "."))
    if value is None or (isinstance(value, str) and not value.strip()):
        raise row.error(f"{column} is empty. Give it a number, or remove the row.")
    if isinstance(value, bool) or not isinstance(value, int | float | Decimal):
        mixed = isinstance(value, str) and any(number.fullmatch(_normalised(value)) for number in _NUMBER.values())
        hint = f" The decimal mark here is {mark!r}; see data.decimal." if mixed else ""
        raise row.error(f"{column} must be a number, not {quoted(value)}.{hint}")
    if not -_LARGEST_FLOAT32 < value < _LARGEST_FLOAT32:
        raise row.error(f"{column} must be a finite number that fits 32 bits, not {quoted(row[column])}.")
    return float(value)
