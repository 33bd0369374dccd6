"""Generates through transformers' `generate`, in padded batches whose rows do not affect each other."""

import functools
import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from train_entry.data.plan import evaluation_batches
from train_entry.models.forward import sees_padding
from train_entry.models.generation.keys import LENGTH_KEYS, SAMPLING_KEYS
from train_entry.models.generation.rows import MOST_ROWS, Row
from train_entry.models.generation.sampling import Sampler
from train_entry.models.generation.settings import generating_with, without_router_logits
from train_entry.models.language.linear_attention import LINEAR_ATTENTION_DECODERS
from train_entry.models.language.positions import frequency_classes

# With these, a batch's rows affect each other: by their padding, or under beam search by their order.
_KEYS_THAT_READ_THE_PROMPT = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
_KEYS_THAT_SEE_LEFT_PADDING = ("no_repeat_ngram_size", "forced_bos_token_id", "bad_words_ids", "sequence_bias")
_MASKED_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class PaddedBatches:
    """Serves the models and the keys that continuous batching does not. Its fields are those of a `Generator`."""

    model: Any
    tokenizer: Any
    settings: Mapping[str, Any]
    on_token: Callable[[], None]
    token_budget: int

    def generate(self, rows: Sequence[Row], device: torch.device) -> None:
        """Fills in each row's new tokens. A row that ends before its batch does is padded with an end token."""
        for group in self._groups(rows):
            self._generate_group(group, device)

    def _groups(self, rows: Sequence[Row]) -> list[list[Row]]:
        """Divides the rows into batches that fit the budget, with equal limits and no padding where it matters."""
        if any(key in self.settings for key in _KEYS_THAT_READ_THE_PROMPT):
            return [[row] for row in rows]
        may_pad = self._may_pad()
        # A batch changes its rotary frequencies when its longest row does, which must be when each row would alone.
        spans = np.array([(len(row.prompt), len(row.prompt) + row.most) for row in rows])
        groups: dict[Any, list[Row]] = defaultdict(list)
        for row, (first, last) in zip(rows, frequency_classes(self.model.config, spans), strict=True):
            groups[row.fewest, row.most, first, None if may_pad and first == last else len(row.prompt)].append(row)
        return [part for group in groups.values() for part in self._within_budget(group)]

    def _within_budget(self, group: list[Row]) -> list[list[Row]]:
        """Splits a group of rows, so that the KV cache of each part stays within the budget."""
        cached = np.array([len(row.prompt) + row.most for row in group]) * self.settings.get("num_beams", 1)
        parts = evaluation_batches(len(group), cached, MOST_ROWS, self.token_budget)
        return [[group[place] for place in sorted(part)] for part in parts]

    def _may_pad(self) -> bool:
        if self.model.config.is_encoder_decoder:
            return not sees_padding(self.model)
        return _takes_left_padding(self.model) and not any(key in self.settings for key in _KEYS_THAT_SEE_LEFT_PADDING)

    def _generate_group(self, rows: list[Row], device: torch.device) -> None:
        is_encoder_decoder = self.model.config.is_encoder_decoder
        side = "right" if is_encoder_decoder else "left"
        sequences = [torch.from_numpy(row.prompt) for row in rows]
        ids = pad_sequence(sequences, True, self.settings.get("pad_token_id", 0), side)
        mask = pad_sequence([torch.ones_like(each) for each in sequences], True, 0, side)

        search = {key: value for key, value in self.settings.items() if key not in (*LENGTH_KEYS, *SAMPLING_KEYS)}
        search |= {"do_sample": False, "min_new_tokens": rows[0].fewest, "max_new_tokens": rows[0].most}
        if ends := self.settings.get("eos_token_id"):
            search["pad_token_id"] = ends[0]  # so that a row that a stop string has ended is followed by an end token
        sampling = [_SeededSampling(self.settings, rows)] if self.settings["do_sample"] else []
        with generating_with(self.model, search):
            output = self.model.generate(
                input_ids=ids.to(device),
                attention_mask=mask.to(device),
                generation_config=self.model.generation_config,
                logits_processor=transformers.LogitsProcessorList(sampling),
                stopping_criteria=transformers.StoppingCriteriaList([functools.partial(self._after_each_step, rows)]),
                tokenizer=self.tokenizer,
                **without_router_logits(self.model),
            )
        for row, new in zip(rows, output[:, 1 if is_encoder_decoder else ids.shape[1] :].tolist(), strict=True):
            row.new = new

    def _after_each_step(self, rows: list[Row], input_ids: Tensor, scores: Any, **keywords: Any) -> Tensor:
        """Gives a lone row without beams its new token, and calls `on_token`. As a criterion, it ends no row."""
        if len(input_ids) == 1:
            rows[0].new.append(int(input_ids[0, -1]))
        self.on_token()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _SeededSampling(transformers.LogitsProcessor):
    """Turns greedy search into sampling, by leaving each row only the token that a `Sampler` draws."""

    def __init__(self, settings: Mapping[str, Any], rows: Sequence[Row]) -> None:
        self._sampler = Sampler(settings)
        self._seeds = [row.seed for row in rows]
        self._generated = np.zeros(len(rows), np.int64)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        tokens = self._sampler.draw(scores, self._seeds, self._generated)
        self._generated += 1
        return torch.full_like(scores, -torch.inf).scatter_(1, tokens[:, None], 0.0)


def _takes_left_padding(model: Any) -> bool:
    """Tells whether a decoder surely ignores padding before its prompt.

    It must take positions and a mask, and have no recurrent or convolutional layer. Qwen3.5's are an exception: they
    set the padding's states to zero, and have no bias, so that they begin the prompt as they would alone.
    """
    hf_config = model.config.get_text_config()
    layer_types = set(getattr(hf_config, "layer_types", None) or ())
    has_only_attention = layer_types <= _MASKED_LAYERS and not getattr(model, "_is_stateful", False)
    takes_mask = {"position_ids", "attention_mask"} <= inspect.signature(model.forward).parameters.keys()
    return takes_mask and (has_only_attention or hf_config.model_type in LINEAR_ATTENTION_DECODERS)
