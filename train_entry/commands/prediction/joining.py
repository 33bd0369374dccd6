"""Joins parts of JSON Lines into one file, in the format that its name gives. It holds one part at a time."""

import contextlib
import io
import json
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from train_entry.errors import InputError
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.storage.spreadsheets import csv_text

Contents = Callable[[], Iterable[bytes]]
"""Yields the parts' lines, each time that it is called."""

_FORMATS = ("jsonl", "ndjson", "csv", "tsv", "parquet")
_BYTES_IN_A_ROW_GROUP = 16 << 20


def format_of(output: Location) -> str:
    if (kind := output.name.rpartition(".")[2].lower()) not in _FORMATS:
        raise InputError(f"--output: name a file that ends in .jsonl, .csv, .tsv or .parquet, not {output.name}.")
    return kind


def join_parts(contents: Contents, output: Location) -> None:
    """Writes the output whole, or leaves it as it was."""
    kind = format_of(output)
    with scratch_folder() as scratch:
        with (scratch / "joined").open("wb") as file:
            if kind == "parquet":
                _write_parquet(contents, file)
            else:
                file.writelines(_as_csv(contents, "," if kind == "csv" else "\t") if "sv" in kind else contents())
        output.copy_from(Location(str(scratch / "joined")))


def _rows_in(content: bytes) -> list[dict[str, Any]]:
    return list(map(json.loads, content.splitlines()))


def _as_csv(contents: Contents, separator: str) -> Iterator[bytes]:
    columns = list(dict.fromkeys(name for part in contents() for row in _rows_in(part) for name in _flat(row)))
    yield csv_text([columns], separator).encode(errors="replace")
    for part in contents():
        rows = ([row.get(name) for name in columns] for row in map(_flat, _rows_in(part)))
        yield csv_text(rows, separator).encode(errors="replace")


def _flat(row: dict[str, Any]) -> dict[str, Any]:
    """Gives each target of a regression, and each label's probability, a column of its own."""
    cells: dict[str, Any] = {}
    for name, value in row.items():
        is_spread = name in ("prediction", "probabilities") and isinstance(value, dict)
        cells |= {f"{name}.{key}": each for key, each in value.items()} if is_spread else {name: value}
    return cells


def _write_parquet(contents: Contents, file: io.BufferedWriter) -> None:
    """A column whose values have no type in common is written as text."""
    import pyarrow as pa
    import pyarrow.parquet as pq

    types: dict[str, Any] = {}
    for rows in map(_rows_in, contents()):
        for name in dict.fromkeys(name for row in rows for name in row):
            types[name] = _common_type(types.get(name, pa.null()), [row.get(name) for row in rows])
    as_text = {name for name, kind in types.items() if kind is None or "struct<>" in str(kind)}
    schema = pa.schema((name, pa.string() if name in as_text else kind) for name, kind in types.items())
    with pq.ParquetWriter(file, schema) as writer:
        tables = []
        for rows in map(_rows_in, contents()):
            for row in rows:
                row.update({name: _as_text(row.get(name)) for name in as_text})
            tables.append(pa.Table.from_pylist(rows, schema))
            if sum(table.nbytes for table in tables) >= _BYTES_IN_A_ROW_GROUP:
                writer.write_table(pa.concat_tables(tables))
                tables.clear()
        if tables:
            writer.write_table(pa.concat_tables(tables))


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
