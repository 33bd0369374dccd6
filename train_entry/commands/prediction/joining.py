"""Joins parts of JSON Lines into one file, in the format that its name gives. It holds one part at a time."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from train_entry.commands.prediction.columns import free_names
from train_entry.commands.prediction.parts import output_exists
from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.records import file_digest
from train_entry.storage.scratch import scratch_folder
from train_entry.storage.spreadsheets import csv_text

Contents = Callable[[], Iterable[bytes]]
"""Yields the parts' lines, each time that it is called."""

_FORMATS = ("jsonl", "ndjson", "csv", "tsv", "parquet")
_SEPARATORS = {"csv": ",", "tsv": "\t"}
_BYTES_IN_A_ROW_GROUP = 16 << 20


def format_of(output: Location) -> str:
    if (kind := output.name.rpartition(".")[2].lower()) not in _FORMATS:
        raise InputError(f"--output: name a file that ends in .jsonl, .csv, .tsv or .parquet, not {output.name}.")
    return kind


def join_parts(contents: Contents, output: Location, overwrite: bool) -> None:
    """Writes the output whole, or leaves it as it was. A file may have appeared there since the prediction began."""
    kind = format_of(output)
    with scratch_folder() as scratch:
        joined = Location(str(scratch / "joined"))
        with joined.path.open("wb") as file:
            if kind == "parquet":
                _write_parquet(contents, file)
            elif kind in _SEPARATORS:
                file.writelines(_as_csv(contents, _SEPARATORS[kind]))
            else:
                file.writelines(contents())
        if overwrite or not output.exists():
            output.copy_from(joined)
        elif file_digest(output) != file_digest(joined):  # a pod may have been evicted just after it wrote the file
            raise output_exists(output)


def _rows_in(content: bytes) -> list[dict[str, Any]]:
    return list(map(json.loads, content.splitlines()))


def _as_csv(contents: Contents, separator: str) -> Iterator[bytes]:
    columns = list(dict.fromkeys(column for part in contents() for row in _rows_in(part) for column in _flat(row)))
    # An earlier prediction's CSV, as the input, has columns such as `prediction.score` of its own.
    names = [".".join(column) for column in columns]
    clashing = {".".join(column) for column in columns if len(column) > 1}.intersection(column[0] for column in columns)
    renamed = free_names(clashing, names)
    header = [renamed.get(column[0], name) for column, name in zip(columns, names, strict=True)]
    yield csv_text([header], separator).encode(errors="backslashreplace")
    for part in contents():
        rows = ([row.get(column) for column in columns] for row in map(_flat, _rows_in(part)))
        yield csv_text(rows, separator).encode(errors="backslashreplace")


def _flat(row: dict[str, Any]) -> dict[tuple[str, ...], Any]:
    """Returns a row's cells, with one for each target of a regression and for each label's probability."""
    cells: dict[tuple[str, ...], Any] = {}
    for name, value in row.items():
        is_spread = name in ("prediction", "probabilities") and isinstance(value, dict)
        cells |= {(name, key): each for key, each in value.items()} if is_spread else {(name,): value}
    return cells


def _write_parquet(contents: Contents, file: io.BufferedWriter) -> None:
    """Writes the parts as Parquet. A column whose values have no type in common is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types: dict[str, Any] = {}
    has_long_integers = set()
    for rows in map(_rows_for_parquet, contents()):
        for name in dict.fromkeys(name for row in rows for name in row):
            values = [row.get(name) for row in rows]
            types[name] = _common_type(types.get(name, pa.null()), values)
            if _has_long_integer(values):
                has_long_integers.add(name)
    as_text = {
        name
        for name, kind in types.items()
        if kind is None or "struct<>" in str(kind) or (name in has_long_integers and "double" in str(kind))
    }
    schema = pa.schema((name, pa.string() if name in as_text else kind) for name, kind in types.items())
    with pq.ParquetWriter(file, schema) as writer:
        tables = []
        for rows in map(_rows_for_parquet, contents()):
            for row in rows:
                row.update({name: _as_text(row.get(name)) for name in as_text})
            tables.append(pa.Table.from_pylist(rows, schema))
            if sum(table.nbytes for table in tables) >= _BYTES_IN_A_ROW_GROUP:
                writer.write_table(pa.concat_tables(tables))
                tables.clear()
        if tables:
            writer.write_table(pa.concat_tables(tables))


def _rows_for_parquet(content: bytes) -> list[dict[str, Any]]:
    """Returns a part's rows, with each tool call's arguments as JSON text. A struct would mix those of all tools."""
    rows = _rows_in(content)
    for row in rows:
        calls = row.get("tool_calls")
        for call in calls if isinstance(calls, list) else ():
            function = call.get("function", call) if isinstance(call, dict) else None
            if isinstance(function, dict) and "arguments" in function:
                function["arguments"] = _as_text(function["arguments"])
    return rows


def _has_long_integer(value: Any) -> bool:
    """Returns whether a JSON value holds an integer that a double cannot."""
    if isinstance(value, list | dict):
        return any(map(_has_long_integer, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int) and abs(value) > 2**53


def _common_type(so_far: Any, values: list[Any]) -> Any:
    """Returns the Arrow type that holds both, or None if there is none."""
    import pyarrow as pa

    with contextlib.suppress(pa.ArrowException, OverflowError):
        if so_far is not None:
            schemas = [pa.schema([("values", each)]) for each in (so_far, pa.array(values).type)]
            return pa.unify_schemas(schemas, promote_options="permissive").types[0]
    return None


def _as_text(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)
