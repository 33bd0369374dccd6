"""The form in which a built-in task holds a split, from `encode` on."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from train_entry.cache.cached_map import CachedMap
from train_entry.data.encoded import Arrays, Table

ColumnMaker = Callable[[list[Any]], Arrays]
"""A function from a chunk of examples to some columns of their shard."""


@dataclass(frozen=True)
class EncodedSplit:
    """A split as a table of columns, which can be read once `precompute` has run the encoding."""

    encoding: CachedMap

    @property
    def table(self) -> Table:
        return self.encoding.table

    def __len__(self) -> int:
        return len(self.table)
