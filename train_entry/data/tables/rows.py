"""What the readers of tables share: their `data` keys, the `Request` that they get, and the `Row` that they yield."""

import datetime
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from decimal import Decimal
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from train_entry.config.loop import FileData
from train_entry.config.section import KeyProblem
from train_entry.data.reading import warn
from train_entry.errors import InputError, listed, quoted, suggestion

ColumnName = Annotated[
    str, BeforeValidator(lambda name: str(name) if type(name) is int else name, json_schema_input_type=str | int)
]
"""A column's heading or, in a table without a header, its number."""
ONE_OR_MORE = BeforeValidator(
    lambda value: [value] if isinstance(value, str | int) else value, json_schema_input_type=list[str | int] | str | int
)
Columns = Annotated[list[ColumnName], Field(min_length=1), ONE_OR_MORE]


class TableLayout(FileData):
    """The keys that say how a table is laid out, where its content leaves that open."""

    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    """The character between the cells of a text table."""
    quoting: bool | None = None
    """Whether quotation marks enclose cells, or are plain text."""
    header: bool = True
    """Whether a text table or a sheet has a header. Without one, its columns are named "0", "1" and so on."""
    sheet: str | None = None
    """The sheet of an Excel workbook. The default is the one that has the wanted columns."""


class TableData(TableLayout):
    """The keys of a task that reads tables."""

    decimal: Literal[".", ","] | None = None
    """The decimal mark of the numbers in a text table."""


def check_are_distinct(key: str, columns: Sequence[str]) -> None:
    """Refuses a key that names one column twice."""
    if len(set(columns)) < len(columns):
        raise KeyProblem(key, "a column is named twice. Keep one.")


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

    layout: TableLayout
    inputs: Sequence[str]
    labels: Sequence[str] = ()
    others: Sequence[str] = ()
    every_row: bool = False
    """Whether rows are kept that are empty or look like a heading."""
    single_line: bool = False
    """Whether a cell cannot span lines, as that of a single word cannot."""

    @property
    def columns(self) -> list[str]:
        """Every column that the file must have."""
        return [*self.inputs, *self.labels, *self.others]


@dataclass(slots=True)
class Tally:
    """A count of the rows with one problem, and the place of the first, so that one message reports them all."""

    count: int = 0
    file: str = ""
    line: int = 0

    def add(self, file: str, line: int) -> None:
        """Counts the row at this place."""
        if not self.count:
            self.file, self.line = file, line
        self.count += 1

    def warn(self, problem: str) -> None:
        """Warns of the rows, if there are any. `problem` ends a sentence such as "3 rows ..."."""
        if self.count:
            warn(f"{self.file}:{self.line}: {self.count} rows {problem}")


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
