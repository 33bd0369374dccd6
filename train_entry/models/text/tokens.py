"""Packed token sequences, which lie end to end with no padding."""

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.data.encoded import Arrays, Table, ragged


@dataclass(frozen=True)
class Tokens:
    """A batch of packed sequences."""

    ids: Tensor
    """The token ids, (tokens,)."""
    lengths: np.ndarray
    """The length of each sequence, (sequences,). It stays on the host."""
    types: Tensor | None = None
    """The token type ids, (tokens,), for pairs of texts."""
    host_ids: np.ndarray | None = None
    """The ids as an array that stays on the host, for code that reads them and would otherwise wait for a GPU."""

    @property
    def starts(self) -> np.ndarray:
        """The index of each sequence's first token, (sequences,)."""
        return np.cumsum(self.lengths) - self.lengths

    def indices_of(self, sequences: np.ndarray) -> np.ndarray:
        """Returns the indices of these sequences' tokens."""
        return concat_ranges(self.starts[sequences], self.lengths[sequences])

    def select(self, sequences: np.ndarray) -> "Tokens":
        """Returns the batch of these sequences, in that order."""
        indices = self.indices_of(sequences)
        on_device = array_to_device(indices, self.ids.device)
        types = None if self.types is None else self.types[on_device]
        host_ids = None if self.host_ids is None else self.host_ids[indices]
        return Tokens(self.ids[on_device], self.lengths[sequences], types, host_ids)

    def parts(self, most_tokens: int) -> Iterator[tuple["Tokens", int]]:
        """Yields runs of whole sequences with about so many tokens, each with the index of its first token."""
        starts = self.starts
        borders = np.flatnonzero(np.diff(starts // most_tokens)) + 1
        for run in np.split(np.arange(len(starts)), borders) if len(starts) else ():
            first, end = int(starts[run[0]]), int(starts[run[-1]] + self.lengths[run[-1]])
            types = None if self.types is None else self.types[first:end]
            yield Tokens(self.ids[first:end], self.lengths[run], types), first


@dataclass(frozen=True)
class Sequences:
    """Sequences of ids on the host: `ids` is (tokens,), and `lengths` is (sequences,)."""

    ids: np.ndarray
    lengths: np.ndarray

    @classmethod
    def from_lists(cls, ids: Sequence[Sequence[int]]) -> "Sequences":
        lengths = np.fromiter(map(len, ids), np.int32, len(ids))
        return cls(np.fromiter(itertools.chain.from_iterable(ids), np.int32, lengths.sum()), lengths)


def id_column(name: str, rows: Sequence[Sequence[int]]) -> Arrays:
    """Returns a shard's column that has a list of integers for each example."""
    sequences = Sequences.from_lists(rows)
    return ragged(name, sequences.ids, sequences.lengths)


def array_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns the array as a tensor on the device, without waiting for the work that a GPU has queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns `arange(start, start + length)` for each start and length, concatenated."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def positions_in(lengths: np.ndarray) -> np.ndarray:
    """Returns each item's position in its own sequence, for sequences of these lengths that lie end to end."""
    return concat_ranges(np.zeros_like(lengths), lengths)


def take_tokens(table: Table, indices: np.ndarray, name: str = "ids") -> Tokens:
    """Returns the sequences at `indices` of the column `name` as a batch. Those of `ids` may have `types`."""
    ids = table[name].take(indices)
    types = torch.from_numpy(table["types"].take(indices)) if name == "ids" and "types" in table.columns else None
    return Tokens(torch.from_numpy(ids), table[name].lengths[indices].astype(np.int64), types, host_ids=ids)


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer puts before a text, and those that it puts after."""
    bare, with_special = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(index for index in range(len(with_special) + 1) if with_special[index : index + len(bare)] == bare)
    return with_special[:start], with_special[start + len(bare) :]
