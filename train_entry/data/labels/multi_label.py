"""Reads the labels of a row that may have any number of them."""

import ast
import re
from collections.abc import Sequence
from typing import Any

from train_entry.data.tables.cells import as_label
from train_entry.data.tables.rows import Row
from train_entry.errors import quoted

_SEPARATORS = ",;|"
_FLAGS = {"1": True, "true": True, "yes": True, "0": False, "false": False, "no": False}
_ARRAY = re.compile(r"\[[\d.\s]*\]")
_LONGEST_LITERAL = 100_000


def labels_in_cell(row: Row, column: str, separator: str | None) -> list[str]:
    """Returns the distinct labels of a list, or of a text that separates them. An empty cell has none."""
    value = row[column]
    items = _split(row, column, separator) if isinstance(value, str) else value
    labels = list(map(as_label, items if isinstance(items, list) else [items]))
    if None in labels:
        raise row.error(f"{column} must hold labels that are strings or integers, not {quoted(value)}.")
    names = [str(label) for label in labels if label]
    # Numbers of labels do not repeat, so this is a 0 or a 1 for each label.
    if {name.lower() for name in names} <= {"0", "1", "true", "false"} and len(set(names)) < len(names):
        if len(names) == 2:
            raise row.error(
                f"{column} is {quoted(value)}, a 0 or a 1 for each of two labels, which other rows cannot be told "
                "from labels' numbers. Write the labels' names, or give each label a column."
            )
        return [str(index) for index, name in enumerate(names) if _FLAGS[name.lower()]]
    return list(dict.fromkeys(names))


def is_list(cell: Any) -> bool:
    """Tells whether a cell is a list, also as pandas and NumPy write one into a CSV file."""
    return isinstance(cell, list) or (isinstance(cell, str) and cell.strip()[:1] + cell.strip()[-1:] == "[]")


def labels_in_columns(row: Row, columns: Sequence[str]) -> list[str]:
    """Returns the place in `columns`, as text, of each one that is marked in this row."""
    marked = []
    for index, column in enumerate(columns):
        if (flag := _FLAGS.get((as_label(row[column]) or "").lower())) is None:
            raise row.error(f"{column} must be 0 or 1, or true or false, not {quoted(row[column])}.")
        if flag:
            marked.append(str(index))
    return marked


def _split(row: Row, column: str, separator: str | None) -> list[Any]:
    text = row[column].strip()
    if is_list(text):
        if _ARRAY.fullmatch(text):
            return [number.rstrip(".") for number in text[1:-1].split()]
        try:
            return list(ast.literal_eval(re.sub(r"(['\"])\s+(?=['\"])", r"\1,", text[:_LONGEST_LITERAL])))
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            text = text[1:-1]
    found = [separator] if separator else [each for each in _SEPARATORS if each in text]
    if len(found) > 1:
        raise row.error(
            f"in {column}, {quoted(found[0])} or {quoted(found[1])} may separate the labels of {quoted(text)}. "
            "Name the one that does in data.label_separator."
        )
    return list(text.split(found[0])) if found else [text]
