"""Rows of a table, and how a wanted column is found among a file's."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from train_entry.errors import InputError, listed, quoted, suggestion


@dataclass(frozen=True, slots=True)
class Row:
    file: str
    line: int
    cells: dict[str, Any]
    """Every cell, under the name that the file gives it."""
    names: dict[str, str]
    """The file's name for each wanted column."""
    is_labelled: bool = True
    split: str | None = None
    """train, val or test, where a column says so."""

    def __getitem__(self, column: str) -> Any:
        return self.cells.get(self.names[column])

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.file}:{self.line}: {problem}")


def folded(name: str) -> str:
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_columns(wanted: Sequence[str], header: Sequence[str], place: str) -> dict[str, str]:
    """Letter case and spaces matter only where they tell two columns apart."""
    names = {}
    for column in wanted:
        found = [name for name in header if name == column] or [
            name for name in header if folded(name) == folded(column)
        ]
        if not found:
            named = [name for name in header if name]
            hint = suggestion(column, named)
            hint = f"{hint} " if hint.startswith("Did") else ""
            raise InputError(
                f"{place}: there is no column {quoted(column)}. {hint}The columns are: {listed(named, 30)}."
            )
        if len(found) > 1:
            raise InputError(f"{place}: {len(found)} columns are named {quoted(column)}. Rename all but one.")
        names[column] = found[0]
    return names
