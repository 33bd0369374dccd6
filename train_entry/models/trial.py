"""Runs a model on a short, fixed input, on which its fast path is compared with the stock model."""

import contextlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.determinism import EPSILON_32, rounding_step
from train_entry.models.adaptations import Adaptations, FastPath, warn_of_stock_path
from train_entry.models.forward import masked_logprobs, sequence_logits, token_logits
from train_entry.models.generation.checking import cached_logprobs
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.text.tokens import Tokens, array_to_device, positions_in
from train_entry.randomness import seed_for

_TEXT = (
    "In the morning the children walked to school along the river, and they talked about the books that they had read "
    "during the long summer holiday with their friends. Then it began to rain, so they ran to the old bridge and "
    "waited there until the clouds had gone. When they came to the classroom at last, the teacher was already writing "
    "the first question of the day on the board."
)
"""On random tokens, a pretrained model magnifies rounding far more."""
_LENGTHS = (31, 47, 5, 18)
"""They are enough for filler rows and for two blocks of causal attention. A leak changes the short one most."""
_SKIPS = (44, 0, 11, 20)
"""The tokens of the text that each sequence leaves out after the shared prefix."""
_SHARED_PREFIX = 3
_HEADS = ("ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")
_OUTPUT_TOLERANCE_32, _OUTPUT_TOLERANCE_16 = 1e-3, 0.1


def trial_tokens(tokenizer: Any, max_length: int, device: torch.device) -> Tokens:
    """Returns a few parts of one text. Their lengths differ, and they begin alike, as chats do."""
    lengths = np.minimum(_LENGTHS, max_length)
    positions = positions_in(lengths)
    skips = np.where(positions < _SHARED_PREFIX, 0, np.repeat(_SKIPS, lengths))
    ids = _text_ids(tokenizer, max(np.add(_LENGTHS, _SKIPS)))[positions + skips]
    return Tokens(array_to_device(ids, device), lengths, host_ids=ids)


def _text_ids(tokenizer: Any, count: int) -> np.ndarray:
    """Returns so many ids of `_TEXT`, with random ones for the words that the tokenizer does not know."""
    ordinary = np.setdiff1d(np.arange(len(tokenizer)), tokenizer.all_special_ids)
    ids: np.ndarray = np.random.default_rng(seed_for("trial tokens")).choice(ordinary, count)
    with contextlib.suppress(Exception):  # which a tokenizer without an unknown token raises
        of_text = np.array(tokenizer(_TEXT, add_special_tokens=False, verbose=False)["input_ids"][:count], np.int64)
        known = np.flatnonzero(np.isin(of_text, ordinary))
        ids[known] = of_text[known]
    if (first := tokenizer.cls_token_id or tokenizer.bos_token_id) is not None:
        ids[0] = first
    return ids


def trial_loss(model: Any, tokens: Tokens, adaptations: Adaptations, writes_text: bool) -> Callable[[], Tensor] | None:
    """Returns a function that computes a loss as training does, or None for a model that cannot be tried."""
    if _is_changed_by_short_input(model):
        return None
    if writes_text:
        return lambda: _language_loss(model, tokens, adaptations)
    if type(model).__name__.endswith(_HEADS):
        return lambda: _encoder_loss(model, tokens, adaptations)
    return None


def check_frozen_model(model: Any, fast_path: FastPath, outputs: Callable[[], Tensor], name: str) -> None:
    """Turns on the fast path of a probe's encoder or a teacher, unless that changes its `outputs`, which have a `name`.

    The model must have its kernels, and no packed weights yet, since the stock path cannot read those.
    """
    if _is_changed_by_short_input(model):
        fast_path.is_on = True
        return
    with torch.no_grad():
        fast_path.is_on = False
        stock = outputs().float()
        fast_path.is_on = True
        difference = float((outputs().float() - stock).norm() / stock.norm().clamp(min=1e-30))
    is_32_bit = rounding_step(model, model.device) == EPSILON_32
    fast_path.is_on = difference <= (_OUTPUT_TOLERANCE_32 if is_32_bit else _OUTPUT_TOLERANCE_16)
    if not fast_path.is_on:
        warn_of_stock_path(f"{name} differ by {difference:.2%}")


def _is_changed_by_short_input(model: Any) -> bool:
    """Tells whether the model is a sparse BigBird, which would keep the full attention that a short input gets."""
    return getattr(model.config, "attention_type", None) == "block_sparse"


def _language_loss(model: Any, tokens: Tokens, adaptations: Adaptations) -> Tensor:
    is_target, sources = np.ones(len(tokens.ids), bool), None
    if model.config.is_encoder_decoder:
        sources = Tokens(tokens.ids.flip(0), tokens.lengths[::-1].copy())
    else:
        is_target[tokens.starts] = False
    cached = cached_logprobs(model, tokens, sources, adaptations)
    logprobs = token_logprobs(model, tokens, is_target, adaptations, sources=sources, weights=1.0)
    if cached is None:
        return -logprobs.total
    # Whatever generation gets wrong adds to the loss, which then differs from the stock model's.
    indices, values = cached
    return (logprobs.values.detach()[indices] - values).abs().sum() - logprobs.total


def _encoder_loss(model: Any, tokens: Tokens, adaptations: Adaptations) -> Tensor:
    rows = torch.arange(0, len(tokens.ids), 2, device=tokens.ids.device)
    if type(model).__name__.endswith("ForMaskedLM"):
        return -masked_logprobs(model, tokens, rows, tokens.ids.flip(0)[rows], adaptations).total
    if model.config.is_encoder_decoder:  # whose head reads the state at the end token
        ends = array_to_device(tokens.starts + tokens.lengths - 1, tokens.ids.device)
        tokens = Tokens(tokens.ids.index_fill(0, ends, model.config.eos_token_id), tokens.lengths)
    if type(model).__name__.endswith("ForSequenceClassification"):
        logits = sequence_logits(model, tokens, adaptations)
    else:
        logits, _ = token_logits(model, tokens, rows, adaptations)
    # Unlike a cross entropy, this has a gradient with a single output too, and however well the model is trained.
    return functional.softplus(logits.float()).sum() + logits.float().square().sum()
