"""Writes a table that is held in memory as a Parquet file, so that it is hashed, uploaded and read like any other."""

import itertools
import json
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from train_entry.errors import InputError, StorageError, first_line, quoted
from train_entry.storage import Location
from train_entry.storage.records import file_digest

_BATCH_ROWS = 10_000
_FEATURES_KEY = b"huggingface"

_Columns = Callable[[], Iterator[Mapping[Any, Any]]]
"""A function that starts a pass over the batches, each of which has the values of every column."""


def is_frame(value: object) -> bool:
    """Returns whether a value is a pandas DataFrame, a `datasets.Dataset` or a pyarrow Table. It imports nothing."""
    return _library_of(value) is not None


def write_frame(value: Any, folder: Path) -> Location:
    """Writes a frame, or a list of dicts, as a Parquet file in `folder` that is named by its content."""
    import pyarrow
    from filelock import FileLock

    if not len(value):
        raise InputError("the table has no rows.")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder, prefix=".") as scratch:
            written = Path(scratch, "table")
            _write(*_batches(value), written)
            content = file_digest(Location(str(written.absolute())))
            target = Location(str(folder.absolute() / f"{content[:32]}.parquet")).as_literal()
            # A sound copy is left alone, since a run that reads it would take a new date for a change.
            with FileLock(folder / ".lock"):
                if not (target.exists() and file_digest(target) == content):
                    written.replace(target.path)
    except OSError as error:
        raise StorageError(f"Cannot write the table to {folder}: {first_line(error)}") from None
    except pyarrow.ArrowException as error:
        raise InputError(f"the table cannot be stored ({first_line(error)}). Drop the columns not needed.") from None
    return target


def _library_of(value: object) -> str | None:
    for kind in type(value).__mro__:
        library = kind.__module__.partition(".")[0]
        # A user's own module may well be called datasets, so that class is known by its whole path.
        is_dataset = (kind.__module__, kind.__name__) == ("datasets.arrow_dataset", "Dataset")
        if is_dataset or (library, kind.__name__) in (("pandas", "DataFrame"), ("pyarrow", "Table")):
            return library
    return None


def _batches(value: Any) -> tuple[Iterator[Any], bytes | None]:
    """Returns the value as Arrow tables of one schema, and the description of its features if it has one."""
    library, starts = _library_of(value), range(0, len(value), _BATCH_ROWS)
    if library == "pyarrow":
        return (value.slice(start, _BATCH_ROWS) for start in starts), _features(value.schema)
    if library == "pandas":
        if all(name is not None and name not in value.columns for name in value.index.names):
            value = value.reset_index()
        names = _column_names(value.columns)
        parts = [value.iloc[start : start + _BATCH_ROWS] for start in starts]
        return _typed(lambda: ({name: part.iloc[:, at] for at, name in enumerate(names)} for part in parts)), None
    if library == "datasets":
        features, shown = _features(value.features.arrow_schema), value.format
        if shown["type"] == "custom":  # a transform may number the labels anew, so the features no longer hold
            return _typed(lambda: (value[start : start + _BATCH_ROWS] for start in starts)), None
        columns = None if shown["output_all_columns"] else shown["columns"]
        names = [name for name in value.column_names if columns is None or name in columns]
        return (batch.select(names) for batch in value.with_format("arrow").iter(_BATCH_ROWS)), features
    for number, row in enumerate(value, start=1):
        if not isinstance(row, Mapping):
            raise InputError(f"row {number} must be a dict of columns, not {quoted(row)}.")
    keys = list(dict.fromkeys(key for row in value for key in row))
    parts = [value[start : start + _BATCH_ROWS] for start in starts]
    return _typed(lambda: ({key: [row.get(key) for row in part] for key in keys} for part in parts)), None


def _features(schema: Any) -> bytes | None:
    """Returns the features that `datasets` keeps in a schema, without the fingerprint, which tells only of history."""
    try:
        features = json.loads((schema.metadata or {})[_FEATURES_KEY])["info"]["features"]
    except (KeyError, TypeError, ValueError):
        return None
    return json.dumps({"info": {"features": features}}).encode()


def _column_names(columns: Sequence[Any]) -> list[str]:
    names = ["_".join(filter(None, map(str, name))) if isinstance(name, tuple) else str(name) for name in columns]
    if not names:
        raise InputError("the table has no columns.")
    name, count = Counter(names).most_common(1)[0]
    if count > 1:
        raise InputError(f"{count} columns are named {quoted(name)}. Rename all but one.")
    return names


def _typed(batches: _Columns) -> Iterator[Any]:
    """Yields Python values as Arrow tables. A first pass finds a type that fits all batches of each column."""
    import pyarrow

    types: dict[Any, Any] = {}
    for batch in batches():
        for name, values in batch.items():
            types[name] = _common_type(types.get(name, pyarrow.null()), values)
    names = _column_names(list(types))
    for batch in batches():
        yield pyarrow.table([_array(batch[name], kind, name) for name, kind in types.items()], names=names)


def _common_type(earlier: Any, values: Any) -> Any:
    """Returns the Arrow type that holds the values and those before them, or None if there is none."""
    import pyarrow

    if earlier is None:
        return None
    try:
        kinds = (earlier, _plain(pyarrow.array(values, from_pandas=True)).type)
        schemas = [pyarrow.schema({"values": kind}) for kind in kinds]
        return pyarrow.unify_schemas(schemas, promote_options="permissive").field(0).type
    except (pyarrow.ArrowException, TypeError, ValueError, OverflowError):
        return None


def _array(values: Any, kind: Any, name: Any) -> Any:
    """Returns a column's values as an array of that type. Mixed values become text, as they would in a CSV file."""
    import pyarrow

    try:
        if kind is not None:
            return _plain(pyarrow.array(values, from_pandas=True)).cast(kind)
        return pyarrow.array([_as_text(value) for value in values], pyarrow.string())
    except (pyarrow.ArrowException, TypeError, ValueError) as error:
        raise InputError(
            f"the column {quoted(name)} cannot be stored ({first_line(error)}). Give it one type, or drop it."
        ) from None


def _as_text(value: Any) -> str | None:
    if value is None or type(value).__name__ in ("NAType", "NaTType"):
        return None
    if type(value).__module__ == "numpy" and not value.shape:
        value = value.item()
    if not isinstance(value, str | int | float):
        raise TypeError(f"it holds {quoted(value)}, and its values have no type in common")
    return str(value) if value == value else None


def _plain(array: Any) -> Any:
    """Returns categories as their values, so that the unused ones and their order play no part."""
    import pyarrow

    return array.cast(array.type.value_type) if pyarrow.types.is_dictionary(array.type) else array


def _write(batches: Iterator[Any], features: bytes | None, file: Path) -> None:
    """Writes bytes that depend on the rows alone, and not on how Arrow happens to hold them."""
    import pyarrow
    import pyarrow.parquet

    tables = (
        pyarrow.table([_plain(column) for column in batch.columns], names=_column_names(batch.column_names))
        for batch in batches
    )
    first = next(tables)
    with pyarrow.parquet.ParquetWriter(file, first.schema, store_schema=False) as writer:
        for table in itertools.chain([first], tables):
            writer.write_table(table.combine_chunks())
        if features:
            writer.add_key_value_metadata({_FEATURES_KEY: features})
