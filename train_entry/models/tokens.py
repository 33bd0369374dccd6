"""Packed token sequences, which lie end to end with no padding."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import log

_CHUNK_TEXTS = 4096


@dataclass(frozen=True)
class Tokens:
    """A batch of packed sequences."""

    ids: Tensor
    """The token ids, (tokens,)."""
    lengths: np.ndarray
    """The length of each sequence, (sequences,). It stays on the host."""
    types: Tensor | None = None
    """The token type ids, (tokens,), for pairs of texts."""

    @property
    def starts(self) -> np.ndarray:
        """The index of each sequence's first token, (sequences,)."""
        return np.cumsum(self.lengths) - self.lengths


class Sequences:
    """The packed sequences of a whole split, from which batches are taken."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, types: np.ndarray | None = None) -> None:
        self.ids = ids
        self.lengths = lengths
        self.types = types
        self.starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def from_lists(cls, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> "Sequences":
        return cls(
            _concatenate(ids),
            np.array([len(each) for each in ids], dtype=np.int32),
            _concatenate(types) if types else None,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index] + self.lengths[index]]

    def take(self, indices: np.ndarray) -> Tokens:
        """Returns the sequences at `indices` as a batch."""
        lengths = self.lengths[indices].astype(np.int64)
        positions = concat_ranges(self.starts[indices], lengths)
        types = None if self.types is None else torch.from_numpy(self.types[positions].astype(np.int64))
        return Tokens(torch.from_numpy(self.ids[positions].astype(np.int64)), lengths, types)


def array_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Returns the array as a tensor on the device, without waiting for the work that a GPU has queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def concat_ranges(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Returns `arange(start, start + length)` for each start and length, concatenated."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def tokenize(tokenizer: Any, texts: Sequence[str], pairs: Sequence[str] | None, max_length: int) -> Sequences:
    """Tokenizes texts, or pairs of texts. It truncates them to `max_length`, and warns of how many it cut."""
    ids: list[list[int]] = []
    types: list[list[int]] = []

    def encode(indices: Sequence[int], limit: int) -> Any:
        second = pairs and [pairs[index] for index in indices]
        return tokenizer(
            [texts[i] for i in indices], second, truncation=True, max_length=limit, return_attention_mask=False
        )

    for start in range(0, len(texts), _CHUNK_TEXTS):
        encoded = encode(range(start, min(start + _CHUNK_TEXTS, len(texts))), max_length)
        ids += encoded["input_ids"]
        if pairs:
            types += encoded.get("token_type_ids", [])
    at_limit = [index for index, each in enumerate(ids) if len(each) == max_length]
    # A text that fills the limit was cut only if it also fills a higher one.
    with_more_room = encode(at_limit, max_length + 1)["input_ids"] if at_limit else []
    if cut := sum(len(each) > max_length for each in with_more_room):
        log.warning(
            "%s of %s texts are over %d tokens (data.max_length), and are cut.",
            f"{cut:,}",
            f"{len(texts):,}",
            max_length,
        )
    # A tokenizer without special tokens makes nothing of an empty text, and a model needs something.
    filler = next((id_ for id_ in (tokenizer.eos_token_id, tokenizer.unk_token_id) if id_ is not None), 0)
    return Sequences.from_lists([each or [filler] for each in ids], [each or [0] for each in types])


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """Returns the ids that the tokenizer puts before a text, and those that it puts after."""
    bare, with_special = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(index for index in range(len(with_special) + 1) if with_special[index : index + len(bare)] == bare)
    return with_special[:start], with_special[start + len(bare) :]


def _concatenate(rows: Iterable[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), dtype=np.int32)
