"""Generates text for many prompts at once, so that each gets what it would get alone."""

import contextlib
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch

from train_entry.context import DEFAULT_TOKEN_BUDGET
from train_entry.models.adaptations import UNADAPTED, Adaptations
from train_entry.models.generation.batching import KeptPrefix, generate_continuously
from train_entry.models.generation.cache import KVCache
from train_entry.models.generation.padded import PaddedBatches
from train_entry.models.generation.passes import can_use_cache
from train_entry.models.generation.rows import Row
from train_entry.models.generation.search import Search, can_search
from train_entry.models.generation.settings import as_list, decoder_positions
from train_entry.models.language.positions import frequency_classes
from train_entry.models.text.tokens import Tokens


@dataclass(frozen=True)
class Generated:
    """What a model has generated after a prompt. A `ResponseParser` makes text of it."""

    ids: list[int]
    """The new tokens, which end with the stop token if the model chose one."""
    finish_reason: Literal["stop", "length"]
    """Whether the text ended by itself, or at the length limit."""


@dataclass(frozen=True)
class Generator:
    """Generates with the `settings` that `generation_settings` gave, and keeps nothing between its calls.

    It takes continuous batching where that serves the model and the settings, and otherwise transformers' `generate`.
    """

    model: Any
    tokenizer: Any
    settings: Mapping[str, Any]
    on_token: Callable[[], None] = lambda: None
    """A function that is called after each step of a search, which it may end by raising."""
    token_budget: int = DEFAULT_TOKEN_BUDGET
    """The most tokens in the KV cache, unless one prompt alone needs more."""
    adaptations: Adaptations = UNADAPTED

    @torch.no_grad()
    def generate(self, prompts: Tokens, seeds: Sequence[int]) -> list[Generated]:
        """Returns a generation for each prompt. `seeds` has one for each, which decides its samples.

        For several samples, repeat a prompt with other seeds. Continuous batching computes and stores it once.
        """
        ids = prompts.ids.cpu().numpy() if prompts.host_ids is None else prompts.host_ids
        rows = [
            self._row(ids[start : start + length], seed)
            for start, length, seed in zip(prompts.starts, prompts.lengths.tolist(), seeds, strict=True)
        ]
        self._fill(rows, prompts.ids.device, self.on_token)
        return [self._ended(row.new, row.most) for row in rows]

    @torch.no_grad()
    def stream(
        self, prompt: Sequence[int], seed: int, on_ids: Callable[[list[int]], None], kept: KeptPrefix
    ) -> Generated:
        """Generates for one prompt, and gives `on_ids` all the new ids after each step. Beam search has none to give.

        With continuous batching, a decoder computes only the part of the prompt that `kept` lacks from earlier calls.
        """
        row = self._row(np.array(prompt), seed)

        def on_token() -> None:
            self.on_token()
            on_ids(row.new)

        can_keep = row.start_token is None and self._divide([row])[0]
        with kept.lent_to(row) if can_keep else contextlib.nullcontext() as cache:
            self._fill([row], self.model.device, on_token, cache)
        return self._ended(row.new, row.most)

    def _row(self, prompt: np.ndarray, seed: int) -> Row:
        start_token = self.settings.get("decoder_start_token_id") if self.model.config.is_encoder_decoder else None
        return Row(prompt.astype(np.int64), seed, *self._limits(len(prompt)), start_token)

    def _fill(
        self, rows: list[Row], device: torch.device, on_token: Callable[[], None], cache: KVCache | None = None
    ) -> None:
        """Fills in each row's new tokens."""
        continuous, padded = self._divide([row for row in rows if row.most])
        if continuous:
            search = Search(self.settings, self.tokenizer)
            generate_continuously(self.model, continuous, search, self.token_budget, on_token, cache)
        if padded:
            PaddedBatches(self.model, self.tokenizer, self.settings, on_token, self.token_budget).generate(
                padded, device
            )

    def _divide(self, rows: list[Row]) -> tuple[list[Row], list[Row]]:
        """Returns the rows for continuous batching, and those for `generate`."""
        lacks_start = self.model.config.is_encoder_decoder and "decoder_start_token_id" not in self.settings
        if lacks_start or not (can_use_cache(self.model, self.adaptations) and can_search(self.settings)):
            return [], rows
        # A row that outgrows the usual rotary frequencies would change those of all the rows in its pass.
        classes = frequency_classes(self.model.config, np.array([len(row.prompt) + row.most for row in rows], int))
        return list(itertools.compress(rows, classes == 0)), list(itertools.compress(rows, classes))

    def _limits(self, prompt_length: int) -> tuple[int, int]:
        """Returns the fewest and the most new tokens for a prompt. transformers would count its padding too."""
        settings, hf_config = self.settings, self.model.config
        before = 1 if hf_config.is_encoder_decoder else prompt_length
        most = settings.get("max_new_tokens") or settings["max_length"] - before
        if positions := decoder_positions(hf_config):
            most = min(most, positions - before)
        fewest = settings.get("min_new_tokens", settings.get("min_length", 0) - before)
        return max(0, min(fewest, most)), max(0, most)

    def _ended(self, ids: list[int], most: int) -> Generated:
        """Returns a row's new tokens without any padding, and why they end."""
        ends = self.settings.get("eos_token_id", ())
        length = next((index for index, token in enumerate(ids) if token in ends), len(ids))
        if stops := as_list(self.settings.get("stop_strings")):
            text = self.tokenizer.decode(ids[:length], clean_up_tokenization_spaces=False)
            if any(stop in text for stop in stops):
                return Generated(ids[:length], "stop")
        is_cut = length >= most - ("forced_eos_token_id" in self.settings)
        return Generated(ids[:length], "length") if is_cut else Generated(ids[: length + 1], "stop")
