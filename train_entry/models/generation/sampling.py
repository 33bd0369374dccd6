"""Draws each row's next token on the device, with random numbers that depend only on its seed and its position."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn import functional

from train_entry.models.text.tokens import array_to_device
from train_entry.randomness import uniform

_ROOM_FOR_TIES = 32


class Sampler:
    """Samples as the sampling keys say. transformers' own sampling lets a row's text depend on its neighbours.

    It chooses a block of the vocabulary and then a token in it, each as the largest log-probability plus Gumbel noise.
    So a row needs only a few hundred random numbers, which the host makes without seeing a score. Unlike a draw from
    the cumulative sum, the choice hardly ever depends on the scores' last bits.
    """

    def __init__(self, settings: Mapping[str, Any]) -> None:
        self._top_k = settings.get("top_k", 0)
        self._before_top_k = _warpers(settings, "temperature", "top_h")
        self._from_top_k = _warpers(settings, "top_k", "top_p", "min_p", "typical_p", "epsilon_cutoff", "eta_cutoff")

    def draw(self, scores: Tensor, seeds: Sequence[int], generated: np.ndarray) -> Tensor:
        """Returns a token for each row of `scores`. `generated` counts each row's tokens so far."""
        probabilities = self._warped(scores).softmax(1)
        size = 2 ** (scores.shape[1].bit_length() // 2 - 1)  # most vocabularies are a multiple of this
        if missing := -scores.shape[1] % size:
            probabilities = functional.pad(probabilities, (0, missing))
        blocks = probabilities.unflatten(1, (-1, size))
        noise = array_to_device(_gumbel(seeds, generated, blocks.shape[1] + size), scores.device)
        block = (blocks.sum(2).log() + noise[:, size:]).argmax(1)
        within = blocks.take_along_dim(block[:, None, None], 1)[:, 0]
        return block * size + (within.log() + noise[:, :size]).argmax(1)

    def _warped(self, scores: Tensor) -> Tensor:
        scores = self._before_top_k(None, scores)
        if self._top_k and len(self._from_top_k) > 1:
            # The later warpers would sort the whole vocabulary. `top_k` also keeps the tokens that tie with its last.
            best, tokens = scores.topk(min(2 * self._top_k + _ROOM_FOR_TIES, scores.shape[1]))
            return torch.full_like(scores, -torch.inf).scatter_(1, tokens, self._from_top_k(None, best))
        warped: Tensor = self._from_top_k(None, scores)
        return warped


def _gumbel(seeds: Sequence[int], generated: np.ndarray, count: int) -> np.ndarray:
    """Returns `count` values of Gumbel noise for each row's next token."""
    # Without this hash, rows with nearby seeds would have the same numbers in other places.
    starts = (uniform(np.array(seeds, np.uint64), 0) * 2.0**53).astype(np.int64) + generated * count
    draws = uniform(starts[:, None] + np.arange(count), 1).clip(min=2.0**-53)
    noise: np.ndarray = -np.log(-np.log(draws))
    return noise.astype(np.float32)


def _warpers(settings: Mapping[str, Any], *keys: str) -> Any:
    """Returns transformers' warpers for those of `keys` that have an effect."""
    classes_and_neutral_values = {
        "temperature": (transformers.TemperatureLogitsWarper, 1),
        "top_h": (transformers.TopHLogitsWarper, None),
        "top_k": (transformers.TopKLogitsWarper, 0),
        "top_p": (transformers.TopPLogitsWarper, 1),
        "min_p": (transformers.MinPLogitsWarper, 0),
        "typical_p": (transformers.TypicalLogitsWarper, 1),
        "epsilon_cutoff": (transformers.EpsilonLogitsWarper, 0),
        "eta_cutoff": (transformers.EtaLogitsWarper, 0),
    }
    warpers = transformers.LogitsProcessorList()
    for key in keys:
        warper, neutral = classes_and_neutral_values[key]
        if settings.get(key, neutral) != neutral:
            warpers.append(warper(settings[key]))
    return warpers
