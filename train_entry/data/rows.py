"""The row of a table, and the search for a wanted column among a file's."""

import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from train_entry.errors import InputError, listed, quoted, suggestion


@dataclass(frozen=True, slots=True)
class Row:
    """One record of a data file, with its place there. `row[column]` gives the cell of a wanted column."""

    file: str
    line: int
    cells: dict[str, Any]
    """Every cell, under the name that the file gives it."""
    names: dict[str, str]
    """The file's name for each wanted column."""
    is_labelled: bool = True
    split: str | None = None
    """The row's split (train, val or test), if a split column was read."""

    def __getitem__(self, column: str) -> Any:
        return self.cells.get(self.names[column])

    def error(self, problem: str) -> InputError:
        """Returns an error that starts with this row's file and line."""
        return InputError(f"{self.file}:{self.line}: {problem}")


def folded(name: str) -> str:
    """Returns a column's name as names are compared: without letter case, and with spaces for underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_columns(wanted: Sequence[str], header: Sequence[str], place: str) -> dict[str, str]:
    """Returns the header's name for each wanted column. An exact match wins, and else `folded` names count."""
    names = {}
    for column in wanted:
        found = [name for name in header if name == column]
        if not found:
            found = [name for name in header if folded(name) == folded(column)]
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
