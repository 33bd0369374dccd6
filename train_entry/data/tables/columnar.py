"""Reads Parquet and Arrow files by batches, with the label names that Hugging Face data sets keep in them."""

import contextlib
import json
import os
import struct
from collections.abc import Iterator
from typing import IO, Any

import pyarrow.compute
import pyarrow.ipc
import pyarrow.parquet
from pyarrow import types

from train_entry.data.compression import check_unpacked_size
from train_entry.data.reading import declare_labels, watch_for_changes
from train_entry.data.tables.rows import Request, Row, as_json_value, find_columns
from train_entry.data.text import MAX_ROW_CHARACTERS, row_too_long
from train_entry.errors import InputError, first_line
from train_entry.storage import Location
from train_entry.storage.data_sets.descriptions import class_label_names

_BATCH_ROWS = 1024
_BATCH_BYTES = 64_000_000
_PYTHON_BYTES = 4_000_000
"""How much of a batch becomes Python objects at once, which are several times as large."""
_ARROW_FILE = b"ARROW1\0\0"


def read_columnar(file: Location, is_parquet: bool, request: Request) -> Iterator[Row]:
    """Streams the rows of a Parquet or Arrow file. A row's number, from 1, stands for its line."""
    name = str(file)
    with _opened(file, is_parquet) as (schema, batches, size):
        names = find_columns(request.columns, schema.names, name)
        if len(request.labels) == 1 and (labels := _class_names(schema, names[request.labels[0]])):
            declare_labels(file, labels)
        not_json = [field.name for field in schema if not _is_json_type(field.type)]
        number, unpacked = 0, 0
        for batch in batches:
            batch_size = _unpacked_size(batch)
            unpacked += batch_size
            check_unpacked_size(file, unpacked, size)
            step = _rows_within(_PYTHON_BYTES, batch_size // max(batch.num_rows, 1))
            for start in range(0, batch.num_rows, step):
                part = batch.slice(start, step)
                if batch_size > MAX_ROW_CHARACTERS and _unpacked_size(part) > MAX_ROW_CHARACTERS:
                    _check_row_sizes(file, part.select(list(set(names.values()))), number)
                for cells in part.to_pylist():
                    number += 1
                    for column in not_json:
                        cells[column] = as_json_value(cells[column])
                    yield Row(name, number, cells, names)


def column_names(file: Location, is_parquet: bool) -> list[str]:
    """Returns the names of the file's columns."""
    with _opened(file, is_parquet) as (schema, _, _):
        return list(schema.names)


@contextlib.contextmanager
def _opened(file: Location, is_parquet: bool) -> Iterator[tuple[Any, Iterator[Any], int]]:
    """Yields the file's schema, its record batches and its size. An error in reading them becomes an `InputError`."""
    with watch_for_changes(file), file.open() as raw:
        size = raw.seek(0, os.SEEK_END)
        raw.seek(0)
        try:
            yield *(_open_parquet if is_parquet else _open_arrow)(file, raw, size), size
        except MemoryError:  # pyarrow's is an ArrowException too, and says nothing about the file
            raise
        except (pyarrow.ArrowException, OSError, ValueError, OverflowError, struct.error) as error:
            kind = "Parquet" if is_parquet else "Arrow"
            raise InputError(
                f"{file} is not a whole {kind} file ({first_line(error)}). Copy or download it again."
            ) from None


def _open_parquet(file: Location, raw: IO[bytes], size: int) -> tuple[Any, Iterator[Any]]:
    parquet = pyarrow.parquet.ParquetFile(raw, buffer_size=1 << 20, pre_buffer=False)
    unpacked, largest_dictionary = 0, 1
    for group in map(parquet.metadata.row_group, range(parquet.num_row_groups)):
        for chunk in map(group.column, range(group.num_columns)):
            unpacked += max(chunk.total_uncompressed_size, chunk.num_values)
            if chunk.has_dictionary_page:
                share = (chunk.data_page_offset - chunk.dictionary_page_offset) / max(chunk.total_compressed_size, 1)
                largest_dictionary = max(largest_dictionary, int(share * chunk.total_uncompressed_size))
    check_unpacked_size(file, unpacked, size)
    # Every row of a batch may repeat one value that fills a dictionary.
    batch_rows = min(
        _rows_within(_BATCH_BYTES, largest_dictionary),
        _rows_within(_PYTHON_BYTES, unpacked // max(parquet.metadata.num_rows, 1)),
    )

    def batches() -> Iterator[Any]:
        for group in range(parquet.num_row_groups):  # one reader for all groups would hold on to each one's buffers
            yield from parquet.iter_batches(batch_rows, row_groups=[group], use_threads=False)

    return parquet.schema_arrow, batches()


def _rows_within(size: int, row_size: int) -> int:
    return min(max(size // max(row_size, 1), 1), _BATCH_ROWS)


def _open_arrow(file: Location, raw: IO[bytes], size: int) -> tuple[Any, Iterator[Any]]:
    has_footer = raw.read(len(_ARROW_FILE)) == _ARROW_FILE
    raw.seek(len(_ARROW_FILE) if has_footer else 0)
    check_unpacked_size(file, _declared_size(raw), size)
    raw.seek(0)
    options = pyarrow.ipc.IpcReadOptions(use_threads=False)
    if has_footer:
        reader = pyarrow.ipc.open_file(raw, options=options)
        return reader.schema, map(_validated, map(reader.get_batch, range(reader.num_record_batches)))
    reader = pyarrow.ipc.open_stream(raw, options=options)
    return reader.schema, map(_validated, reader)


def _validated(batch: Any) -> Any:
    batch.validate(full=True)  # Arrow trusts the offsets in a file, and damaged ones would crash the process
    return batch


def _declared_size(raw: IO[bytes]) -> int:
    """Returns the bytes that the compressed buffers of an Arrow stream say they unpack to.

    pyarrow unpacks a whole batch before it tells its size, so this reads the flatbuffers of Arrow's Message.fbs.
    """

    def number(kind: str, at: int) -> int:
        return int(struct.unpack_from(f"<{kind}", message, at)[0])

    def field(table: int, index: int) -> int:
        layout = table - number("i", table)
        offset = number("H", layout + 4 + 2 * index) if 4 + 2 * index < number("H", layout) else 0
        return offset and table + offset

    def target(at: int) -> int:
        return at + number("I", at)

    total = 0
    while len(prefix := raw.read(8)) == 8 and prefix.startswith(b"\xff" * 4) and prefix[4:] != bytes(4):
        message = raw.read(min(int.from_bytes(prefix[4:], "little"), _BATCH_BYTES))
        root, body = target(0), raw.tell()
        kind, batch = number("B", field(root, 1)), target(field(root, 2))
        if kind == 2:  # a dictionary, which holds a record batch
            batch = target(field(batch, 1))
        if kind in (2, 3) and field(batch, 3):  # it is compressed, and each buffer starts with its unpacked size
            buffers = target(field(batch, 2))
            for entry in range(buffers + 4, buffers + 4 + 16 * number("I", buffers), 16):
                if number("q", entry + 8):
                    raw.seek(body + number("Q", entry))
                    total += max(int.from_bytes(raw.read(8), "little", signed=True), 0)
        raw.seek(body + (number("Q", field(root, 3)) if field(root, 3) else 0))
    return total


def _unpacked_size(batch: Any) -> int:
    """Returns the bytes of a batch, counting a text of a dictionary as often as it is used."""
    size = batch.num_rows
    for column in batch.columns:
        if types.is_dictionary(column.type) and _is_string(column.type.value_type):
            lengths = pyarrow.compute.binary_length(column.dictionary).take(column.indices)
            size += pyarrow.compute.sum(lengths).as_py() or 0
        else:
            size += column.nbytes
    return int(size)


def _check_row_sizes(file: Location, batch: Any, rows_before: int) -> None:
    for index in range(batch.num_rows):
        row = batch.slice(index, 1)
        size = _unpacked_size(row)
        # A character takes up to four bytes, and a number in a list takes eight.
        if size > 8 * MAX_ROW_CHARACTERS or (
            size > MAX_ROW_CHARACTERS
            and sum(len(cell) for cell in row.to_pylist()[0].values() if isinstance(cell, str)) > MAX_ROW_CHARACTERS
        ):
            raise row_too_long(file, rows_before + index + 1)


def _is_string(kind: Any) -> bool:
    return bool(types.is_string(kind) or types.is_large_string(kind))


def _is_json_type(kind: Any) -> bool:
    if types.is_list(kind) or types.is_large_list(kind) or types.is_fixed_size_list(kind) or types.is_dictionary(kind):
        return _is_json_type(kind.value_type)
    return bool(_is_string(kind) or types.is_integer(kind) or types.is_floating(kind) or types.is_boolean(kind))


def _class_names(schema: Any, column: str) -> list[str] | None:
    """Returns the names of the column's ClassLabel feature, which may lie inside a list feature."""
    try:
        return class_label_names(json.loads((schema.metadata or {})[b"huggingface"])["info"]["features"][column])
    except (LookupError, TypeError, ValueError, RecursionError):
        return None
