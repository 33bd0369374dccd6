"""Counted warnings about encoded examples. They lie in the shards, so a start from the cache gives them too."""

import json
import posixpath

import numpy as np

from train_entry.data.encoded.columns import Arrays, Table, text_column
from train_entry.data.tables import Row


class Notes:
    """For each problem, the place of the first example that has it, and the number of such examples."""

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

    def warnings(self, examples: int) -> list[str]:
        """Returns a message for each problem, in a split of so many examples."""
        return [
            f"{place}: {problem} This concerns {count:,} of {examples:,} examples."
            for problem, (place, count) in self._found.items()
        ]

    def _count(self, problem: str, place: str, count: int) -> None:
        first_place, earlier = self._found.get(problem, (place, 0))
        self._found[problem] = first_place, earlier + count
