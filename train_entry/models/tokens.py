"""Token sequences, laid end to end with no padding."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.console import log

_TEXTS_AT_ONCE = 4096


@dataclass(frozen=True)
class Tokens:
    """A batch."""

    ids: Tensor
    lengths: np.ndarray
    types: Tensor | None = None

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths


class Sequences:
    """A whole split."""

    def __init__(self, ids: np.ndarray, lengths: np.ndarray, types: np.ndarray | None = None) -> None:
        self.ids = ids
        self.lengths = lengths
        self.types = types
        self.starts = np.cumsum(lengths, dtype=np.int64) - lengths

    @classmethod
    def of(cls, ids: Sequence[Sequence[int]], types: Sequence[Sequence[int]] | None = None) -> "Sequences":
        return cls(
            _joined(ids), np.array([len(each) for each in ids], dtype=np.int32), _joined(types) if types else None
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, index: int) -> np.ndarray:
        return self.ids[self.starts[index] : self.starts[index] + self.lengths[index]]

    def take(self, indices: np.ndarray) -> Tokens:
        lengths = self.lengths[indices].astype(np.int64)
        places = spans(self.starts[indices], lengths)
        types = None if self.types is None else torch.from_numpy(self.types[places].astype(np.int64))
        return Tokens(torch.from_numpy(self.ids[places].astype(np.int64)), lengths, types)


def sent(array: np.ndarray, device: torch.device) -> Tensor:
    """A blocking copy would wait for all the work that a GPU has queued."""
    return torch.from_numpy(array).to(device, non_blocking=True)


def spans(starts: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """The ranges that begin at `starts`, end to end."""
    return np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths)


def tokenize(tokenizer: Any, texts: Sequence[str], pairs: Sequence[str] | None, max_length: int) -> Sequences:
    """Cuts what is too long, and says how many were."""
    ids: list[list[int]] = []
    types: list[list[int]] = []

    def encode(indices: Sequence[int], limit: int) -> Any:
        second = pairs and [pairs[index] for index in indices]
        return tokenizer(
            [texts[i] for i in indices], second, truncation=True, max_length=limit, return_attention_mask=False
        )

    for start in range(0, len(texts), _TEXTS_AT_ONCE):
        encoded = encode(range(start, min(start + _TEXTS_AT_ONCE, len(texts))), max_length)
        ids += encoded["input_ids"]
        types += encoded.get("token_type_ids", []) if pairs else []
    full = [index for index, each in enumerate(ids) if len(each) == max_length]
    if cut := full and sum(len(each) > max_length for each in encode(full, max_length + 1)["input_ids"]):
        log.warning(
            "%s of %s texts are over %d tokens (data.max_length), and are cut.",
            f"{cut:,}",
            f"{len(texts):,}",
            max_length,
        )
    # A tokenizer without special tokens makes nothing of an empty text, and a model needs something.
    filler = next((id_ for id_ in (tokenizer.eos_token_id, tokenizer.unk_token_id) if id_ is not None), 0)
    return Sequences.of([each or [filler] for each in ids], [each or [0] for each in types])


def special_tokens_around(tokenizer: Any) -> tuple[list[int], list[int]]:
    """What the tokenizer puts before and after a text."""
    bare, whole = (tokenizer("a", add_special_tokens=special)["input_ids"] for special in (False, True))
    start = next(index for index in range(len(whole) + 1) if whole[index : index + len(bare)] == bare)
    return whole[:start], whole[start + len(bare) :]


def _joined(rows: Iterable[Sequence[int]]) -> np.ndarray:
    return np.fromiter(itertools.chain.from_iterable(rows), dtype=np.int32)
