"""Sampling in which each row has random draws of its own."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from train_entry.randomness import uniform


class SeededSampling(transformers.LogitsProcessor):
    """Turns greedy search into sampling, by adding Gumbel noise to the scores that the sampling keys leave.

    The noise is a hash of the row's seed, the number of tokens generated so far, and the token. transformers' own
    sampling draws for the whole batch from one generator, so that a row's text depends on its neighbours.
    """

    def __init__(self, settings: Mapping[str, Any], seeds: Sequence[int]) -> None:
        self._warpers = _warpers(settings)
        self._seeds = np.array(seeds, np.uint64)
        self._generated = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = self._warpers(input_ids, scores)
        places = scores.isfinite().nonzero(as_tuple=True)
        rows, tokens = (each.cpu().numpy() for each in places)
        counters = self._seeds[rows] + (self._generated * scores.shape[1] + tokens).astype(np.uint64)
        self._generated += 1
        noise = -np.log(-np.log(uniform(counters, 0).clip(min=2.0**-53)))
        return scores.index_put(places, scores[places] + torch.from_numpy(noise).to(scores))


def _warpers(settings: Mapping[str, Any]) -> Any:
    """Returns transformers' warpers, in the order in which `generate` applies them."""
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
    return transformers.LogitsProcessorList(
        warper(settings[key])
        for key, (warper, neutral) in classes_and_neutral_values.items()
        if settings.get(key, neutral) != neutral
    )
