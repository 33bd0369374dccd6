"""The form in which a built-in task holds a split, from `encode` on."""

from dataclasses import dataclass

from train_entry.cache.cached_map import CachedMap
from train_entry.data.encoded.columns import Table


@dataclass(frozen=True)
class EncodedSplit:
    """A split as a table of columns, which can be read once `precompute` has run the encoding."""

    encoding: CachedMap

    @property
    def table(self) -> Table:
        return self.encoding.table

    def __len__(self) -> int:
        return len(self.table)
