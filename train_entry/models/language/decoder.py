"""Scores a decoder's predictions of the next token: packed where that is known to be safe, and otherwise padded."""

import functools
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.distributed.sharding.weights import differentiable
from train_entry.models.adaptations import UNADAPTED, Adaptations
from train_entry.models.forward import padded_inputs, padded_layout
from train_entry.models.language.attention import PACKED, SequenceAttention, SharedRows, attention_implementation
from train_entry.models.language.balancing import balancing_of, recording_routers
from train_entry.models.language.early_gradients import EarlyGradients
from train_entry.models.language.head import has_separable_head, head_inputs, head_scores
from train_entry.models.language.scores import TargetScores, scores_of_logits, total_scores
from train_entry.models.language.sizes import CPU_PASS_TOKENS, MOST_TRAINED_SHARE_FOR_PASSES
from train_entry.models.text.tokens import Tokens, array_to_device, concat_ranges

PACKED_DECODERS = (
    "cohere",
    "gemma",
    "gemma2",
    "gemma3_text",
    "gpt2",
    "gpt_neox",
    "granite",
    "llama",
    "mistral",
    "mixtral",
    "olmo2",
    "phi",
    "phi3",
    "qwen2",
    "qwen3",
    "qwen3_moe",
    "smollm3",
    "starcoder2",
)
"""The model types whose tokens meet in attention alone, and which tell the attention function all about their mask."""


def next_token_scores(
    model: Any, tokens: Tokens, is_target: np.ndarray, adaptations: Adaptations = UNADAPTED
) -> TargetScores:
    """Scores the tokens where `is_target`, (tokens,), is true, which it never is for a sequence's first token."""
    if _has_length_dependent_positions(model.config):
        alone = np.arange(len(tokens.lengths))[:, None]
        return total_scores(_scores(model, *_subset(tokens, is_target, each), adaptations) for each in alone)
    # A pass is differentiated at once, which suits a loss of one term.
    may_split = torch.is_grad_enabled() and tokens.ids.is_cpu and not balancing_of(model)
    if may_split and len(passes := _passes(tokens.lengths)) > 1:
        trained = [weight for weight in model.parameters() if weight.requires_grad]
        if sum(weight.numel() for weight in trained) < MOST_TRAINED_SHARE_FOR_PASSES * model.num_parameters():
            early, losses = EarlyGradients([differentiable(weight) for weight in trained]), []
            for sequences in passes:
                loss = _scores(model, *_subset(tokens, is_target, sequences), adaptations).loss
                early.add(loss)
                losses.append(loss.detach())
            return TargetScores(early.attach(torch.stack(losses).sum()), tokens.ids.new_zeros(()))
    return _scores(model, tokens, is_target, adaptations)


def can_pack_decoder(model: Any) -> bool:
    """Tells whether packed sequences give this model's own results."""
    config = model.config
    is_causal = getattr(config, "is_causal", True) and not getattr(config, "use_bidirectional_attention", False)
    is_stock = type(model).__module__.startswith("transformers.") and config.model_type in PACKED_DECODERS
    return is_stock and is_causal


def _scores(model: Any, tokens: Tokens, is_target: np.ndarray, adaptations: Adaptations) -> TargetScores:
    targets = array_to_device(np.flatnonzero(is_target), tokens.ids.device)
    is_packed = can_pack_decoder(model) and not adaptations.has_device_map
    run = _packed_scores if is_packed else functools.partial(_padded_scores, adaptations=adaptations)
    balancing, options = balancing_of(model) if model.training else None, {"use_cache": False}
    if getattr(model.config.get_text_config(decoder=True), "output_router_logits", False):
        options["output_router_logits"] = balancing is not None
    if balancing is None:
        return run(model, tokens, targets, options)[0]
    with recording_routers(model) as passes:
        scores, positions = run(model, tokens, targets, options)
    by_layer = [torch.cat(groups) for groups in zip(*passes, strict=True)]
    return replace(scores, routing=balancing.routing(by_layer, positions))


def _padded_scores(
    model: Any, tokens: Tokens, targets: Tensor, options: dict[str, bool], adaptations: Adaptations
) -> tuple[TargetScores, Tensor]:
    """Returns the scores of the tokens at `targets`, and each token's position among all that the model computed."""
    layout = padded_layout(model, tokens, adaptations)
    labels, wanted = tokens.ids[targets], layout.unpad_index[targets - 1]
    groups: Iterator[dict[str, Any]] = (inputs | options for inputs in padded_inputs(model, tokens, layout))
    if has_separable_head(model):
        scores = head_scores(model, torch.cat([head_inputs(model, **each) for each in groups])[wanted], labels)
    else:
        scores = scores_of_logits(torch.cat([model(**each).logits.flatten(0, 1) for each in groups])[wanted], labels)
    return scores, layout.unpad_index


def _packed_scores(
    model: Any, tokens: Tokens, targets: Tensor, options: dict[str, bool]
) -> tuple[TargetScores, Tensor]:
    """Does for packed sequences what `_padded_scores` does."""
    ids, device = tokens.ids, tokens.ids.device
    positions = array_to_device(concat_ranges(np.zeros_like(tokens.lengths), tokens.lengths), device)
    rows = torch.arange(len(ids), device=device)
    if shared := _shared_rows(tokens):
        ids, positions, rows = ids[shared.token_of_row], positions[shared.token_of_row], shared.row_of_token
    attention = SequenceAttention(tokens.lengths, tokens.lengths, device, shared)
    with attention_implementation([model.config], PACKED):
        features = head_inputs(
            model, input_ids=ids[None], position_ids=positions[None], causal_attention=attention, **options
        )
    return head_scores(model, features.index_select(0, rows[targets - 1]), tokens.ids[targets]), rows


def _shared_rows(tokens: Tokens) -> SharedRows | None:
    """Gives one row to each token that all the sequences begin with, such as those of a system prompt."""
    lengths, device = tokens.lengths, tokens.ids.device
    if len(lengths) < 2:
        return None
    ids = tokens.ids.cpu().numpy() if tokens.host_ids is None else tokens.host_ids
    openings = ids[tokens.starts[:, None] + np.arange(lengths.min())]
    common = int((openings == openings[0]).all(0).cumprod().sum())
    if common < 2:
        return None
    offsets = concat_ranges(np.zeros_like(lengths), lengths)
    has_own_row = offsets >= common
    has_own_row[:common] = True
    row_of_token = np.where(has_own_row, has_own_row.cumsum() - 1, offsets)
    return SharedRows(array_to_device(row_of_token, device), array_to_device(np.flatnonzero(has_own_row), device))


def _passes(lengths: np.ndarray) -> list[np.ndarray]:
    """Deals the sequences, longest first, to the first pass that has room. A longer one than fits goes alone."""
    passes: list[list[int]] = []
    room = np.full(len(lengths), CPU_PASS_TOKENS)
    for index in np.argsort(-lengths, kind="stable").tolist():
        number = int(np.argmax((room >= lengths[index]) | (room == CPU_PASS_TOKENS)))
        if number == len(passes):
            passes.append([])
        passes[number].append(index)
        room[number] -= lengths[index]
    return [np.array(each) for each in passes]


def _subset(tokens: Tokens, is_target: np.ndarray, sequences: np.ndarray) -> tuple[Tokens, np.ndarray]:
    chosen = concat_ranges(tokens.starts[sequences], tokens.lengths[sequences])
    return Tokens(tokens.ids[array_to_device(chosen, tokens.ids.device)], tokens.lengths[sequences]), is_target[chosen]


def _has_length_dependent_positions(config: Any) -> bool:
    """Tells whether the rotary frequencies follow a batch's longest sequence, so that each must run alone."""
    rope = getattr(config.get_text_config(), "rope_parameters", None) or {}
    kinds = [each.get("rope_type", "") for each in (rope, *rope.values()) if isinstance(each, dict)]
    return any("dynamic" in kind or kind == "longrope" for kind in kinds)
