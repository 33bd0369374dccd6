"""Reads tables from CSV, TSV, JSON, Parquet, Arrow and Excel files, and from lines that start with a label."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field

from train_entry.config.loop import FileData
from train_entry.config.section import KeyProblem
from train_entry.data.files import Format, data_files, detect_format
from train_entry.data.reading import refuse_or_warn, warn
from train_entry.data.tables.columnar import column_names, read_columnar
from train_entry.data.tables.delimited import possible_headers, read_delimited
from train_entry.data.tables.json_rows import read_json_array, read_json_lines
from train_entry.data.tables.label_lines import has_label_lines, read_label_lines
from train_entry.data.tables.rows import Request, Row
from train_entry.data.tables.workbooks import read_workbook, sheet_headings
from train_entry.data.text import first_lines, read_lines, read_text
from train_entry.errors import InputError, listed, quoted
from train_entry.storage import Location

ColumnName = Annotated[
    str, BeforeValidator(lambda name: str(name) if type(name) is int else name, json_schema_input_type=str | int)
]
"""A column's heading or, in a table without a header, its number."""
ONE_OR_MORE = BeforeValidator(
    lambda value: [value] if isinstance(value, str | int) else value, json_schema_input_type=list[str | int] | str | int
)
Columns = Annotated[list[ColumnName], Field(min_length=1), ONE_OR_MORE]

_LOOK_AHEAD_LINES = 1000
_SPLITS = {"train": "train", "val": "val", "dev": "val", "valid": "val", "validation": "val", "test": "test"}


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


def layout_keys(config: TableLayout) -> dict[str, Any]:
    """Returns the keys of a `data` section that say how a table is laid out, as arguments of a `Request`."""
    return {key: getattr(config, key) for key in ("encoding", "separator", "quoting", "header", "sheet")}


def check_are_distinct(key: str, columns: Sequence[str]) -> None:
    """Refuses a key that names one column twice."""
    if len(set(columns)) < len(columns):
        raise KeyProblem(key, "a column is named twice. Keep one.")


def read_table(
    path: Location, config: TableData, inputs: Sequence[str], labels: Sequence[str], labelled: bool
) -> Iterator[Row]:
    """Streams the rows of every file that `path` names, in order.

    `inputs` and `labels` name the wanted columns. Unless `labelled`, only the `inputs` must exist, and empty rows are
    kept, so that predictions line up with the file.
    """
    split_column = config.split_column_for(path, labelled)
    request = Request(
        inputs,
        labels if labelled else (),
        [split_column] if split_column else (),
        every_row=not labelled,
        **layout_keys(config),
    )
    has_rows, first_empty, empty = False, "", 0
    for file in data_files(path):
        row, unfilled = None, list(inputs)
        for row in read_rows(file, detect_format(file, config.encoding), request):
            has_rows = True
            if unfilled:
                unfilled = [column for column in unfilled if isinstance(row[column], str) and not row[column].strip()]
            if split_column:
                assign_split(row, split_column, labels)
                if len(labels) == 1 and getattr(config, "multi_label", False):  # an empty cell then means no label
                    row.is_labelled = True
            elif not labelled:
                row.is_labelled = False
                for column in inputs:
                    if row[column] not in (None, ""):
                        break
                else:
                    first_empty, empty = first_empty or f"{row.file}:{row.line}", empty + 1
            yield row
        if labelled and row and unfilled:
            others = [name for name in row.cells if name != row.names[unfilled[0]]]
            refuse_or_warn(
                f"{file}: the column {quoted(unfilled[0])} is empty in every row. "
                f"Fill it, or name another. The other columns are: {listed(others)}."
            )
    if not has_rows:
        raise InputError(f"{path} has no rows.")
    if empty:
        warn(f"{first_empty}: {empty} rows are empty, and are kept in their places.")


def read_rows(file: Location, kind: Format, request: Request) -> Iterator[Row]:
    """Returns the stream of one file's rows, from the reader of its format."""
    if kind in ("parquet", "arrow"):
        return read_columnar(file, kind == "parquet", request)
    if kind == "xlsx":
        return read_workbook(file, request)
    if kind == "json array":
        return read_json_array(str(file), read_text(file, request.encoding), request.columns)
    if kind == "json lines":
        return read_json_lines(str(file), read_lines(file, request.encoding), request.columns)
    opening = first_lines(file, request.encoding, _LOOK_AHEAD_LINES)
    if has_label_lines(opening, request):
        return read_label_lines(file, opening, request)
    return read_delimited(file, opening, request)


def possible_headings(file: Location, kind: Format, request: Request) -> list[list[str]]:
    """Returns each list of names that may be the header of a text table, a workbook, or a Parquet or Arrow file."""
    if kind in ("parquet", "arrow"):
        return [column_names(file, kind == "parquet")]
    if kind == "xlsx":
        return sheet_headings(file, request)
    opening = first_lines(file, request.encoding, _LOOK_AHEAD_LINES)
    return [header.names for header in possible_headers(opening, request)]


def assign_split(row: Row, column: str, labels: Sequence[str]) -> Row:
    """Gives the row the split that `column` names, and returns it. A test row with empty `labels` is unlabelled."""
    row.split = _SPLITS.get(str(row[column]).strip().lower())
    if row.split is None:
        raise row.error(f"{column} must be train, val, dev, valid, validation or test, not {quoted(row[column])}.")
    # Shared tasks often withhold the labels of their test rows.
    row.is_labelled = row.split != "test" or any(row[label] not in (None, "", []) for label in labels)
    return row
