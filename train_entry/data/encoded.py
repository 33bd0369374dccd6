"""Encoded examples as columns of arrays, which lie in shards and may be memory-mapped."""

import functools
import json
import posixpath
from collections.abc import Sequence
from typing import Any

import numpy as np

from train_entry.data.tables.rows import Row

Arrays = dict[str, np.ndarray]
"""One shard. A column has a row for each example, unless `<column>.offsets` says which rows each example has.

A name that starts with `count.` holds one number about the whole shard.
"""


def ragged(name: str, values: np.ndarray, lengths: np.ndarray) -> Arrays:
    """Returns a column in which example i has the next `lengths[i]` rows of `values`."""
    return {name: compact(values), f"{name}.offsets": compact(np.append(0, np.cumsum(lengths, dtype=np.int64)))}


def text_column(name: str, texts: Sequence[str]) -> Arrays:
    """Returns a column that holds a text for each example, which `Column.texts` gives back."""
    encoded = [text.encode() for text in texts]
    return ragged(name, np.frombuffer(b"".join(encoded), np.uint8), np.array(list(map(len, encoded))))


def counted(name: str, count: int) -> Arrays:
    """Returns a number about a shard, which `Table.total` adds up."""
    return {f"count.{name}": np.array([count], np.int64)}


def counts_of(shard: Arrays) -> Arrays:
    """Returns only the numbers about a shard, to carry them over to one that is computed from it."""
    return {name: count for name, count in shard.items() if name.startswith("count.")}


def compact(values: np.ndarray) -> np.ndarray:
    """Returns integers in the smallest type that holds them, and other values as they are."""
    if values.dtype.kind != "i" or values.min(initial=0) < 0 or (highest := values.max(initial=0)) >= 2**31:
        return values
    return values.astype(np.uint8 if highest < 2**8 else np.uint16 if highest < 2**16 else np.int32)


class Column(Sequence[np.ndarray]):
    """One column over all shards. Integers come out as int64, however they are stored."""

    def __init__(self, shards: Sequence[Arrays], name: str) -> None:
        self._values = [shard[name] for shard in shards]
        self._offsets = [shard[f"{name}.offsets"] for shard in shards if f"{name}.offsets" in shard]
        sizes = [len(offsets) - 1 for offsets in self._offsets] or [len(values) for values in self._values]
        self._ends = np.cumsum(sizes, dtype=np.int64)
        self._starts = self._ends - sizes
        self.shard_sizes = sizes
        dtype = np.result_type(*{values.dtype for values in self._values if len(values)} or [self._values[0].dtype])
        self._dtype = np.dtype(np.int64) if dtype.kind in "iu" else dtype

    def __len__(self) -> int:
        return int(self._ends[-1])

    def __getitem__(self, index: Any) -> Any:
        rows = self.take(np.array([range(len(self))[index]]))
        return rows if self._offsets else rows[0]

    @functools.cached_property
    def lengths(self) -> np.ndarray:
        """The number of rows that each example has, (examples,)."""
        return np.concatenate([np.diff(offsets).astype(np.int32) for offsets in self._offsets])

    def take(self, indices: np.ndarray) -> np.ndarray:
        """Returns the rows of the examples at `indices`, end to end, as a new array."""
        shards = np.searchsorted(self._ends, indices, side="right")
        within = indices - self._starts[shards]
        if self._offsets:
            values, offsets = self._values, self._offsets
            places = zip(shards.tolist(), within.tolist(), strict=True)
            parts = [values[shard][offsets[shard][at] : offsets[shard][at + 1]] for shard, at in places]
            # A shard in which this column is empty need not have its type and shape.
            return np.concatenate(
                [part for part in parts if len(part)] or parts[:1], dtype=self._dtype, casting="unsafe"
            )
        rows = np.empty((len(indices), *self._values[0].shape[1:]), self._dtype)
        for shard in set(shards.tolist()):
            is_there = shards == shard
            rows[is_there] = self._values[shard][within[is_there]]
        return rows

    def texts(self, indices: np.ndarray) -> list[str]:
        """Returns the texts at `indices` of a `text_column`."""
        return [self[index].astype(np.uint8).tobytes().decode() for index in indices.tolist()]

    def distinct(self) -> np.ndarray:
        """Returns the values that occur in a column of ids, sorted."""
        occurs = np.zeros(1 + max(int(values.max(initial=0)) for values in self._values), bool)
        for values in self._values:
            occurs[values] = True
        return np.flatnonzero(occurs)


class Table:
    """The columns of one or more shards."""

    def __init__(self, shards: Sequence[Arrays]) -> None:
        self._shards = shards
        self.shard_count = len(shards)
        self.columns = {name: Column(shards, name) for name in sorted(shards[0]) if "." not in name}

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    @property
    def shard_sizes(self) -> list[int]:
        """The number of examples in each shard."""
        return next(iter(self.columns.values())).shard_sizes

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    def total(self, name: str) -> int:
        """Returns the sum over the shards of what `counted` stored."""
        return sum(int(shard[f"count.{name}"][0]) for shard in self._shards if f"count.{name}" in shard)


class Notes:
    """Counted warnings about encoded examples. They lie in the shards, so a start from the cache gives them too.

    For each problem, it keeps the place of the first example that has it, and the number of such examples.
    """

    def __init__(self) -> None:
        self._found: dict[str, tuple[str, int]] = {}

    def add(self, problem: str, row: Row) -> None:
        """Counts one example. Its file's folder is left out, since a cached shard outlives a move of the data."""
        self._count(problem, f"{posixpath.basename(row.file)}:{row.line}", 1)

    def add_table(self, table: Table) -> None:
        """Counts what the table's shards have noted."""
        if column := table.columns.get("notes"):
            for text in column.texts(np.flatnonzero(column.lengths)):
                for problem, (place, count) in json.loads(text).items():
                    self._count(problem, place, count)

    def column(self, rows: int) -> Arrays:
        """Returns the column `notes` for a shard of so many rows, of which the first holds them all."""
        return text_column("notes", [json.dumps(self._found), *[""] * (rows - 1)])

    @property
    def problems(self) -> list[str]:
        return list(self._found)

    def warnings(self, examples: int) -> list[str]:
        """Returns a message for each problem, in a split of so many examples."""
        return [
            f"{place}: {problem} This concerns {count:,} of {examples:,} examples."
            for problem, (place, count) in self._found.items()
        ]

    def _count(self, problem: str, place: str, count: int) -> None:
        first_place, earlier = self._found.get(problem, (place, 0))
        self._found[problem] = first_place, earlier + count
