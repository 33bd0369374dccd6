"""Tables in CSV, TSV, JSON Lines or Parquet."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Literal

from pydantic import Field

from train_entry.config.loop import FileData
from train_entry.console import log
from train_entry.data.delimited import read_delimited
from train_entry.data.json_lines import read_json_lines
from train_entry.data.rows import Row, find_columns
from train_entry.data.text import data_files, extension, read_lines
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
    path: Location, keys: TableData, inputs: Sequence[str], labels: Sequence[str], labelled: bool
) -> list[Row]:
    """The rows of every file that `path` names, in order.

    Unless `labelled`, only the `inputs` columns must exist, and empty rows count, so that predictions line up.
    """
    split_column = keys.split_column_for(path, labelled)
    columns = [*inputs, *(labels if labelled else []), *([split_column] if split_column else [])]
    rows = [row for file in data_files(path) for row in _read_file(file, columns, keys, not labelled)]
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
    split = _SPLITS.get(str(row[column]).strip().lower())
    if split is None:
        raise row.error(f"{column} must be train, val, dev, valid, validation or test, not {quoted(row[column])}.")
    # Shared tasks often withhold the labels of their test rows.
    return replace(
        row, split=split, is_labelled=split != "test" or any(row[label] not in (None, "", []) for label in labels)
    )


def is_json_lines(file: Location, opening: str) -> bool:
    return extension(file) in ("jsonl", "ndjson", "json") or opening.lstrip().startswith('{"')


def _read_file(file: Location, columns: Sequence[str], keys: TableData, every_row: bool) -> list[Row]:
    if extension(file) in ("parquet", "pq") or (file.size() > 12 and file.read(0, 5) == b"PAR1\x15"):
        return _read_parquet(file, columns)
    lines = list(read_lines(file, keys.encoding))
    if is_json_lines(file, next(filter(str.strip, lines), "")):
        return list(read_json_lines(str(file), lines, columns))
    return read_delimited(str(file), lines, columns, keys.separator, keys.quoting, every_row)


def _read_parquet(file: Location, columns: Sequence[str]) -> list[Row]:
    import pyarrow
    import pyarrow.parquet

    try:
        table = pyarrow.parquet.ParquetFile(pyarrow.BufferReader(file.read())).read(use_threads=False)
    except (pyarrow.ArrowException, OSError) as error:
        raise InputError(f"{file} is not a whole Parquet file: {first_line(error)}") from None
    names = find_columns(columns, table.column_names, str(file))
    return [Row(str(file), number, cells, names) for number, cells in enumerate(table.to_pylist(), start=1)]
