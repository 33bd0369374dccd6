"""Fills the masks that a user has written into texts."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.data.encoded import Arrays, counted
from train_entry.models.text.tokens import Tokens, id_column, special_tokens_around
from train_entry.tasks.encoded import EncodedSplit

CANDIDATES = 5


@dataclass(frozen=True)
class MaskedTexts:
    """A batch of windows, with the positions of the masks among their tokens, and how many each text has."""

    tokens: Tokens
    positions: Tensor
    mask_counts: np.ndarray


@dataclass(frozen=True)
class TextsToFill(EncodedSplit):
    """The shards that `MaskFiller.windows` has made."""

    @property
    def lengths(self) -> np.ndarray:
        return self.table["ids"].lengths

    def take(self, indices: np.ndarray) -> MaskedTexts:
        table, lengths = self.table, self.lengths[indices]
        tokens = Tokens(torch.from_numpy(table["ids"].take(indices)), table["window_lengths"].take(indices))
        counts = table["positions"].lengths[indices]
        positions = table["positions"].take(indices) + np.repeat(np.cumsum(lengths) - lengths, counts)
        return MaskedTexts(tokens, torch.from_numpy(positions), counts)


class MaskFiller:
    """Takes BERT's `[MASK]` and RoBERTa's `<mask>` for a mask, as well as the tokenizer's own."""

    def __init__(self, tokenizer: Any, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._mask = re.compile("|".join(map(re.escape, [tokenizer.mask_token, "[MASK]", "<mask>"])))
        self._before, self._after = special_tokens_around(tokenizer)
        self._size = max_length - len(self._before) - len(self._after)

    def windows(self, texts: Sequence[str]) -> Arrays:
        """Returns a shard with each text's `ids` and `window_lengths`, and its masks' `positions` among those ids."""
        tokenizer = self._tokenizer
        spelled = [self._mask.sub(lambda _: tokenizer.mask_token, text) for text in texts]
        rows = list(map(self._windows_of, tokenizer(spelled, add_special_tokens=False, verbose=False)["input_ids"]))
        shard = counted("without masks", sum(not positions for _, _, positions in rows))
        for name, column in zip(("ids", "window_lengths", "positions"), zip(*rows, strict=True), strict=True):
            shard |= id_column(name, column)
        return shard

    def candidates(self, logits: Tensor) -> list[list[dict[str, Any]]]:
        """Returns the likeliest tokens for each mask, from (masks, vocabulary)."""
        best = logits.float().softmax(-1)[:, : len(self._tokenizer)].topk(CANDIDATES)
        return [
            [
                {"token": self._tokenizer.decode([id_]).strip(), "probability": each}
                for id_, each in zip(*row, strict=True)
            ]
            for row in zip(best.indices.tolist(), best.values.tolist(), strict=True)
        ]

    def filled(self, text: str, masks: Sequence[Sequence[dict[str, Any]]]) -> str:
        """Returns the text with the likeliest token in place of each mask."""
        tokens = iter(candidates[0]["token"] for candidates in masks)
        return self._mask.sub(lambda mask: next(tokens, mask[0]), text)

    def _windows_of(self, ids: list[int]) -> tuple[list[int], list[int], list[int]]:
        """Returns the ids of a text's windows, their lengths, and the positions of the masks among those ids.

        A text that is too long gives a window around each of its masks, which near ones share.
        """
        masks = [index for index, id_ in enumerate(ids) if id_ == self._tokenizer.mask_token_id]
        tokens: list[int] = []
        lengths, positions, reach, shift = [], [], 0, 0
        for mask in masks:
            if mask >= reach:
                start = max(0, min(mask - self._size // 2, len(ids) - self._size))
                end = start + self._size
                reach = len(ids) if end >= len(ids) else end - self._size // 4
                shift = len(tokens) + len(self._before) - start
                window = [*self._before, *ids[start:end], *self._after]
                tokens += window
                lengths.append(len(window))
            positions.append(mask + shift)
        return tokens, lengths, positions
