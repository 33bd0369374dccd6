"""Greedy search and sampling for rows that are at different points of their texts."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from train_entry.models.generation.keys import LENGTH_KEYS, SAMPLING_KEYS
from train_entry.models.generation.rows import Row
from train_entry.models.generation.sampling import Sampler
from train_entry.models.generation.settings import as_list
from train_entry.models.text.tokens import array_to_device

_KEYS = {
    *LENGTH_KEYS,
    *SAMPLING_KEYS,
    *("do_sample", "stop_strings", "repetition_penalty", "suppress_tokens", "begin_suppress_tokens"),
    *(f"{name}_token_id" for name in ("eos", "bos", "pad", "decoder_start", "forced_bos", "forced_eos")),
    "renormalize_logits",  # which changes no choice
}
_NEUTRAL_VALUES = {"num_beams": 1, "use_cache": True, "no_repeat_ngram_size": 0, "remove_invalid_values": False}


def can_search(settings: Mapping[str, Any]) -> bool:
    """Tells whether a `Search` applies all these settings."""
    return all(key in _KEYS or value == _NEUTRAL_VALUES.get(key) for key, value in settings.items())


class Search:
    """Chooses each row's next token, and tells which rows have ended, as `generate` would for that row alone."""

    def __init__(self, settings: Mapping[str, Any], tokenizer: Any) -> None:
        self._settings = settings
        self._ends = settings.get("eos_token_id", ())
        self._sampler = Sampler(settings) if settings["do_sample"] else None
        stops, penalty = as_list(settings.get("stop_strings")), settings.get("repetition_penalty", 1)
        self._stop_strings = transformers.StopStringCriteria(tokenizer, stops) if stops else None
        self._penalty: Any = transformers.RepetitionPenaltyLogitsProcessor(penalty) if penalty != 1 else None

    def next_tokens(self, logits: Tensor, rows: Sequence[Row]) -> list[int]:
        """Returns a token for each row. This is the only point of a step at which the host waits for the device."""
        generated = np.array([len(row.new) for row in rows])
        scores = self._processed(logits.float().contiguous(), rows, generated)
        if self._sampler:
            return self._sampler.draw(scores, [row.seed for row in rows], generated).tolist()
        return scores.argmax(1).tolist()

    def have_ended(self, rows: Sequence[Row]) -> np.ndarray:
        """Tells for each row whether its newest token is its last."""
        ended = np.array([len(row.new) == row.most or row.new[-1] in self._ends for row in rows])
        if criterion := self._stop_strings:
            tails = [row.history()[-criterion.maximum_token_len :] for row in rows]
            by_length = defaultdict(list)
            for index, tail in enumerate(tails):
                by_length[len(tail)].append(index)
            for group in by_length.values():
                ended[group] |= criterion(torch.from_numpy(np.stack([tails[index] for index in group])), None).numpy()
        return ended

    def _processed(self, scores: Tensor, rows: Sequence[Row], generated: np.ndarray) -> Tensor:
        """Applies the keys in the order of transformers' logits processors."""
        settings = self._settings
        openings, fewest, most = np.array([(len(row.opening), row.fewest, row.most) for row in rows]).T
        if self._penalty:
            # A token is penalised once, however often it occurs, so a repeated one serves as padding.
            columns = np.arange((openings + generated).max())
            histories = np.stack([row.history().take(columns, mode="clip") for row in rows])
            scores = self._penalty(array_to_device(histories, scores.device), scores).contiguous()
        _fill(scores, generated < fewest, self._ends, -torch.inf)
        _force(scores, openings + generated == 1, settings.get("forced_bos_token_id"))
        _force(scores, generated == most - 1, settings.get("forced_eos_token_id"))
        _fill(scores, np.ones(len(rows), bool), settings.get("suppress_tokens", ()), -torch.inf)
        forced_at_start = (openings == 1) & ("forced_bos_token_id" in settings)
        _fill(scores, generated == forced_at_start, settings.get("begin_suppress_tokens", ()), -torch.inf)
        return scores


def _fill(scores: Tensor, is_chosen: np.ndarray, tokens: Sequence[int], value: float) -> None:
    """Sets the scores of these tokens in the chosen rows. A model's settings may name tokens that it lacks."""
    known = np.array([token for token in tokens if 0 <= token < scores.shape[1]], np.int64)
    places = (np.flatnonzero(is_chosen)[:, None] * scores.shape[1] + known).ravel()
    if len(places):
        scores.view(-1).index_fill_(0, array_to_device(places, scores.device), value)


def _force(scores: Tensor, is_chosen: np.ndarray, token: int | None) -> None:
    """Leaves the chosen rows only this token."""
    if token is not None and is_chosen.any():
        scores.index_fill_(0, array_to_device(np.flatnonzero(is_chosen), scores.device), -torch.inf)
        _fill(scores, is_chosen, [token], 0.0)
