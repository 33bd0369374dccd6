"""Generates text in batches, so that each prompt gets what it would get alone."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from train_entry.context import DEFAULT_TOKEN_BUDGET
from train_entry.data.plan import evaluation_batches
from train_entry.models.forward import sees_padding
from train_entry.models.generation.keys import SAMPLING_KEYS
from train_entry.models.generation.settings import as_list, decoder_positions, generating_with
from train_entry.models.language.linear_attention import LINEAR_ATTENTION_DECODERS
from train_entry.models.language.positions import frequency_classes
from train_entry.models.text.tokens import Tokens
from train_entry.randomness import uniform

_LENGTH_KEYS = ("max_length", "max_new_tokens", "min_length", "min_new_tokens")
# With these, a batch's rows affect each other: by their padding, or under beam search by their order.
_KEYS_THAT_READ_THE_PROMPT = ("encoder_repetition_penalty", "encoder_no_repeat_ngram_size")
_KEYS_THAT_SEE_LEFT_PADDING = ("no_repeat_ngram_size", "forced_bos_token_id", "bad_words_ids", "sequence_bias")
_MASKED_LAYERS = {"full_attention", "sliding_attention"}


@dataclass(frozen=True)
class Generated:
    """What a model has generated after a prompt. A `ResponseParser` makes text of it."""

    ids: list[int]
    """The new tokens, which end with the stop token if the model chose one."""
    finish_reason: Literal["stop", "length"]
    """Whether the text ended by itself, or at the length limit."""


@dataclass(frozen=True)
class Generator:
    """Generates through the model's `generate`, with the `settings` that `generation_settings` gave."""

    model: Any
    tokenizer: Any
    settings: Mapping[str, Any]
    on_token: Callable[[], None] = lambda: None
    """A function that is called after each step of a search, which it may end by raising."""
    token_budget: int = DEFAULT_TOKEN_BUDGET
    """The most tokens in the KV cache, unless one prompt alone needs more."""

    def generate(self, prompts: Tokens, seeds: Sequence[int]) -> list[Generated]:
        """Returns a generation for each prompt. `seeds` has one for each, which decides its samples."""
        sequences = prompts.ids.split(prompts.lengths.tolist())
        found: dict[int, Generated] = {}
        for group in self._groups(prompts.lengths.tolist()):
            results = self._generate_group([sequences[index] for index in group], [seeds[index] for index in group])
            found.update(zip(group, results, strict=True))
        return [found[index] for index in range(len(sequences))]

    def _groups(self, lengths: list[int]) -> list[list[int]]:
        """Divides the prompts into batches that fit the budget, with equal limits and no padding where it matters."""
        if any(key in self.settings for key in _KEYS_THAT_READ_THE_PROMPT):
            return [[index] for index in range(len(lengths))]
        may_pad, limits = self._may_pad(), [self._limits(length) for length in lengths]
        # A batch changes its rotary frequencies when its longest row does, which must be when each row would alone.
        spans = np.array([(length, length + most) for length, (_, most) in zip(lengths, limits, strict=True)])
        groups: dict[Any, list[int]] = defaultdict(list)
        for index, (first, last) in enumerate(frequency_classes(self.model.config, spans)):
            groups[limits[index], first, None if may_pad and first == last else lengths[index]].append(index)
        return [part for group in groups.values() for part in self._within_budget(group, lengths)]

    def _within_budget(self, group: list[int], lengths: list[int]) -> list[list[int]]:
        """Splits a group of prompts, so that the KV cache of each part stays within the budget."""
        _, most = self._limits(lengths[group[0]])
        cached = np.array([lengths[index] + most for index in group]) * self.settings.get("num_beams", 1)
        parts = evaluation_batches(len(group), cached, None, self.token_budget)
        return [[group[place] for place in sorted(part)] for part in parts]

    def _may_pad(self) -> bool:
        if self.model.config.is_encoder_decoder:
            return not sees_padding(self.model)
        return _takes_left_padding(self.model) and not any(key in self.settings for key in _KEYS_THAT_SEE_LEFT_PADDING)

    def _limits(self, prompt_length: int) -> tuple[int, int]:
        """Returns the fewest and the most new tokens for a prompt. transformers would count its padding too."""
        settings, hf_config = self.settings, self.model.config
        before = 1 if hf_config.is_encoder_decoder else prompt_length
        most = settings.get("max_new_tokens") or settings["max_length"] - before
        if positions := decoder_positions(hf_config):
            most = min(most, positions - before)
        fewest = settings.get("min_new_tokens", settings.get("min_length", 0) - before)
        return max(0, min(fewest, most)), max(0, most)

    def _generate_group(self, sequences: list[Tensor], seeds: list[int]) -> list[Generated]:
        fewest, most = self._limits(len(sequences[0]))
        if not most:
            return [Generated([], "length")] * len(sequences)
        is_encoder_decoder = self.model.config.is_encoder_decoder
        side = "right" if is_encoder_decoder else "left"
        ids = pad_sequence(sequences, True, self.settings.get("pad_token_id", 0), side)
        mask = pad_sequence([torch.ones_like(each) for each in sequences], True, 0, side)

        search = {key: value for key, value in self.settings.items() if key not in (*_LENGTH_KEYS, *SAMPLING_KEYS)}
        search |= {"do_sample": False, "min_new_tokens": fewest, "max_new_tokens": most}
        if ends := self.settings.get("eos_token_id"):
            search["pad_token_id"] = ends[0]  # so that a row that a stop string has ended is followed by an end token
        sampling = [_SeededSampling(self.settings, seeds)] if self.settings["do_sample"] else []
        # With this key of its config, a mixture of experts would compute its balancing loss, and fail on the cache.
        has_routers = getattr(self.model.config.get_text_config(decoder=True), "output_router_logits", False)
        options = {"output_router_logits": False} if has_routers else {}
        with generating_with(self.model, search):
            output = self.model.generate(
                input_ids=ids,
                attention_mask=mask,
                generation_config=self.model.generation_config,
                logits_processor=transformers.LogitsProcessorList(sampling),
                stopping_criteria=transformers.StoppingCriteriaList([self._after_each_step]),
                tokenizer=self.tokenizer,
                **options,
            )
        return [self._ended(row, most) for row in output[:, 1 if is_encoder_decoder else ids.shape[1] :].tolist()]

    def _ended(self, ids: list[int], most: int) -> Generated:
        """Returns a row of `generate`'s output without its padding."""
        ends = self.settings.get("eos_token_id", ())
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        if stops := as_list(self.settings.get("stop_strings")):
            text = self.tokenizer.decode(ids[:length], clean_up_tokenization_spaces=False)
            if any(stop in text for stop in stops):
                return Generated(ids[:length], "stop")
        is_cut = length >= most - ("forced_eos_token_id" in self.settings)
        return Generated(ids[:length], "length") if is_cut else Generated(ids[: length + 1], "stop")

    def _after_each_step(self, input_ids: Tensor, scores: Any, **keywords: Any) -> Tensor:
        """Calls `on_token`. As a stopping criterion, it ends no row."""
        self.on_token()
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)


class _SeededSampling(transformers.LogitsProcessor):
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
