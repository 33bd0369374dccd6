"""Turns the plain values that a program gives to `Trainer.predict` into rows."""

import re
from collections.abc import Sequence
from typing import Any

from train_entry.data.tables.rows import Row
from train_entry.errors import InputError, listed, quoted

_SURROGATE = re.compile("[\ud800-\udfff]")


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
