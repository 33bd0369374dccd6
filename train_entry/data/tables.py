"""Reads tables from CSV, TSV, JSON Lines or Parquet files."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from train_entry.config.loop import FileData
from train_entry.console import log
from train_entry.data.delimited import read_delimited
from train_entry.data.files import data_files
from train_entry.data.json_lines import read_json_lines
from train_entry.data.rows import Row, find_columns
from train_entry.data.text import extension, read_lines
from train_entry.errors import InputError, first_line, quoted
from train_entry.storage import Location

_SPLITS = {"train": "train", "val": "val", "dev": "val", "valid": "val", "validation": "val", "test": "test"}


class TableData(FileData):
    """The keys that settle what a table's own content leaves open."""

    separator: Annotated[str, Field(pattern=r'^[^"\r\n]$')] | None = None
    quoting: bool | None = None
    """Whether quotation marks enclose cells, or are plain text."""
    decimal: Literal[".", ","] | None = None


def read_table(
    path: Location, config: TableData, inputs: Sequence[str], labels: Sequence[str], labelled: bool
) -> list[Row]:
    """Returns the rows of every file that `path` names, in order.

    `inputs` and `labels` name the wanted columns. Unless `labelled`, only the `inputs` must exist, and empty rows are
    kept, so that predictions line up with the file.
    """
    split_column = config.split_column_for(path, labelled)
    columns = [*inputs, *labels] if labelled else [*inputs]
    if split_column:
        columns.append(split_column)
    rows = [row for file in data_files(path) for row in _read_file(file, columns, config, every_row=not labelled)]
    if not rows:
        raise InputError(f"{path} has no rows.")
    if split_column:
        return [with_split(row, split_column, labels) for row in rows]
    if labelled:
        return rows
    if empty := [row for row in rows if all(row[column] in (None, "") for column in inputs)]:
        log.warning("%s:%d: %d rows are empty, and are kept in their places.", empty[0].file, empty[0].line, len(empty))
    return [replace(row, is_labelled=False) for row in rows]


def with_split(row: Row, column: str, labels: Sequence[str]) -> Row:
    """Returns the row with the split that `column` names. A test row whose `labels` are empty is unlabelled."""
    split = _SPLITS.get(str(row[column]).strip().lower())
    if split is None:
        raise row.error(f"{column} must be train, val, dev, valid, validation or test, not {quoted(row[column])}.")
    # Shared tasks often withhold the labels of their test rows.
    is_labelled = split != "test" or any(row[label] not in (None, "", []) for label in labels)
    return replace(row, split=split, is_labelled=is_labelled)


def is_json_lines(file: Location, opening: str) -> bool:
    """Returns whether a file is JSON Lines, by its name or by `opening`, its first line with text."""
    return extension(file) in ("jsonl", "ndjson", "json") or opening.lstrip().startswith('{"')


def _read_file(file: Location, columns: Sequence[str], config: TableData, every_row: bool) -> list[Row]:
    if extension(file) in ("parquet", "pq") or (file.size() > 12 and file.read(0, 5) == b"PAR1\x15"):
        return _read_parquet(file, columns)
    lines = list(read_lines(file, config.encoding))
    if is_json_lines(file, next(filter(str.strip, lines), "")):
        return list(read_json_lines(str(file), lines, columns))
    return read_delimited(str(file), lines, columns, config.separator, config.quoting, every_row)


def _read_parquet(file: Location, columns: Sequence[str]) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.read())).read(use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a whole Parquet file: {first_line(error)}") from None
    names = find_columns(columns, table.column_names, str(file))
    return [Row(str(file), number, cells, names) for number, cells in enumerate(table.to_pylist(), start=1)]
