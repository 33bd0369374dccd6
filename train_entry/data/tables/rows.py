"""The `Row` that every reader of tables yields, the `Request` that it is given, and the matching of column names."""

import datetime
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from train_entry.errors import InputError, listed, quoted, suggestion


@dataclass(slots=True)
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


@dataclass(frozen=True)
class Request:
    """The columns to read from a table, and the keys that say how its file is laid out."""

    inputs: Sequence[str]
    labels: Sequence[str] = ()
    others: Sequence[str] = ()
    every_row: bool = False
    """Whether rows are kept that are empty or look like a heading."""
    single_line: bool = False
    """Whether a cell cannot span lines, as that of a single word cannot."""
    encoding: str | None = None
    separator: str | None = None
    quoting: bool | None = None
    header: bool = True
    sheet: str | None = None

    @property
    def columns(self) -> list[str]:
        """Every column that the file must have."""
        return [*self.inputs, *self.labels, *self.others]


@dataclass(slots=True)
class Tally:
    """A count of the rows with one problem, and the line of the first, so that one message reports them all."""

    count: int = 0
    first_line: int = 0

    def add(self, line: int) -> None:
        """Counts the row on this line."""
        self.count += 1
        self.first_line = self.first_line or line

    def __bool__(self) -> bool:
        return self.count > 0


def as_json_value(value: Any) -> Any:
    """Returns a cell of a binary format as a value that JSON can hold."""
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, list | tuple):
        return [as_json_value(item) for item in value]
    if isinstance(value, dict):
        return {key: as_json_value(item) for key, item in value.items()}
    if isinstance(value, Decimal):
        return int(value) if value == value.to_integral_value() else float(value)
    if isinstance(value, bytes):
        try:
            return value.decode()
        except UnicodeDecodeError:
            return {"bytes": len(value)}  # not a string, so that it cannot pass for a text or a label
    return value.isoformat() if isinstance(value, datetime.date | datetime.time) else str(value)


def normalized_name(name: str) -> str:
    """Returns a column's name as names are compared: without letter case, and with spaces for underscores."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def find_columns(wanted: Sequence[str], header: Sequence[str], place: str, advice: str = "") -> dict[str, str]:
    """Returns the header's name for each wanted column. An exact match wins, and else `normalized_name` names count.

    `advice` ends the message about a missing column.
    """
    names = {}
    for column in wanted:
        found = [name for name in header if name == column]
        if not found:
            found = [name for name in header if normalized_name(name) == normalized_name(column)]
        if not found:
            named = [name for name in header if name]
            hint = suggestion(column, named)
            hint = f"{hint} " if hint.startswith("Did") else ""
            raise InputError(
                f"{place}: there is no column {quoted(column)}. {hint}The columns are: {listed(named, 30)}.{advice}"
            )
        if len(found) > 1:
            raise InputError(f"{place}: {len(found)} columns are named {quoted(column)}. Rename all but one.")
        names[column] = found[0]
    return names
