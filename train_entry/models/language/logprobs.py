"""`token_logprobs`, which gives each target token's log-probability. A language model's losses are functions of it."""

import itertools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.distributed.autocasting import autocast_type
from train_entry.distributed.sharding.weights import differentiable
from train_entry.models.adaptations import Adaptations
from train_entry.models.language.cross_entropy import Logprobs, chunked_logprobs, concatenated, logprobs_of_logits
from train_entry.models.language.decoder import decoder_features, recording_routers
from train_entry.models.language.early_gradients import EarlyGradients
from train_entry.models.language.encoder_decoder import encoder_decoder_features
from train_entry.models.language.sizes import CPU_PASS_TOKENS, FOUR_BIT_PASS_TOKENS, MOST_TRAINED_SHARE_FOR_PASSES
from train_entry.models.quantized.four_bits import expansion_of
from train_entry.models.text.tokens import Tokens, array_to_device


def token_logprobs(
    model: Any,
    tokens: Tokens,
    is_target: np.ndarray,
    adaptations: Adaptations,
    *,
    sources: Tokens | None = None,
    groups: np.ndarray | None = None,
    weights: Tensor | float | None = None,
    label_smoothing: float = 0.0,
    router_logits: bool = False,
) -> Logprobs:
    """Returns the log-probability of each of `tokens` where `is_target`, (tokens,), is true, and 0 for the others.

    An encoder-decoder also takes `sources`. For a decoder, the first token of a sequence cannot be a target.

    `groups`, (sequences,), gives the same number to the sequences that answer the same prompt, which is then computed
    once. With `sources`, it is the index of each sequence's source. A prefix that all the sequences share needs none.

    A loss that is a weighted sum of the log-probabilities should give its `weights`, one for all tokens or (tokens,),
    and use the result's `total`. A head that trains then computes its logits once and not twice, and an adapter on
    CPU needs less memory. They are constants. Keep them near 1, since 16-bit gradients are computed before the loss
    is scaled.
    """
    ids, device = tokens.ids, tokens.ids.device
    groups = np.arange(len(tokens.lengths)) if groups is None else groups
    if len(is_target) != len(ids) or len(groups) != len(tokens.lengths):
        raise ValueError("`is_target` needs one value for each token, and `groups` one for each sequence.")
    if sources is None and is_target[tokens.starts].any():
        raise ValueError("The first token of a sequence cannot be a target, since no token predicts it.")
    weights = torch.full(ids.shape, float(weights), device=device) if isinstance(weights, int | float) else weights

    def of_sequences(sequences: np.ndarray) -> Logprobs:
        indices = tokens.indices_of(sequences)
        return token_logprobs(
            model,
            tokens.select(sequences),
            is_target[indices],
            adaptations,
            groups=groups[sequences],
            weights=None if weights is None else weights[array_to_device(indices, device)],
            label_smoothing=label_smoothing,
        )

    if sources is None and weights is not None and torch.is_grad_enabled() and ids.is_cpu and not router_logits:
        passes = _plan_passes(tokens.lengths, groups, _pass_tokens(model, ids))
        if len(passes) > 1 and (trained := _few_trained_parameters(model)):
            return _in_passes(of_sequences, tokens, passes, EarlyGradients(trained))

    targets, routers = array_to_device(np.flatnonzero(is_target), device), None
    if sources is None:
        with recording_routers(model) as recorded:
            features, rows, head = decoder_features(model, tokens, groups, router_logits, adaptations)
        routers = torch.cat(recorded, 1).index_select(1, rows) if recorded else None
        predicting_rows = rows[targets - 1]
    else:
        features, rows, head = encoder_decoder_features(model, sources, tokens, groups, adaptations)
        predicting_rows = rows[targets]
    features = features.index_select(0, predicting_rows.to(features.device))
    arguments = features, ids[targets], None if weights is None else weights[targets], label_smoothing
    if head:
        of_targets = chunked_logprobs(head, *arguments)
    else:
        of_targets = logprobs_of_logits(*arguments, in_place=adaptations.fast_path.is_on)
    values = torch.zeros(len(ids), device=device).index_copy(0, targets, of_targets.values.to(device))
    if weights is not None and torch.is_grad_enabled():
        values.requires_grad_().register_hook(_refuse_gradient)  # or a loss would lose that term in silence
    return replace(of_targets, values=values, router_logits=routers)


def sum_per_sequence(values: Tensor, tokens: Tokens) -> Tensor:
    """Returns the sum of `values`, (tokens,), over each sequence, as (sequences,)."""
    return torch.stack([sequence.sum() for sequence in values.split(tokens.lengths.tolist())])


def _refuse_gradient(gradient: Tensor) -> None:
    raise RuntimeError("With `weights`, only `total` has a gradient. To differentiate `values`, give no weights.")


def _in_passes(
    of_sequences: Callable[[np.ndarray], Logprobs],
    tokens: Tokens,
    passes: list[np.ndarray],
    early: EarlyGradients,
) -> Logprobs:
    """Computes each pass's sequences in turn, and differentiates it before the next begins."""
    parts = []
    for sequences in passes:
        part = of_sequences(sequences)
        early.add(part.total)
        parts.append(replace(part, total=part.total.detach()))
    whole = concatenated(parts)
    order = array_to_device(tokens.indices_of(np.concatenate(passes)).argsort(), tokens.ids.device)
    return Logprobs(whole.values[order], early.attach(whole.total))


def _pass_tokens(model: Any, ids: Tensor) -> int:
    if autocast_type(ids):
        return CPU_PASS_TOKENS[2]
    return FOUR_BIT_PASS_TOKENS if any(map(expansion_of, model.parameters())) else CPU_PASS_TOKENS[4]


def _plan_passes(lengths: np.ndarray, groups: np.ndarray, room: int) -> list[np.ndarray]:
    """Deals the groups to the fewest passes that have room, about equally. A group that fits in none goes alone."""
    members = [np.flatnonzero(groups == number) for number in np.unique(groups)]
    members.sort(key=lambda each: -lengths[each].sum())
    sizes = [min(room, lengths[sequences].sum()) for sequences in members]
    for count in itertools.count(math.ceil(sum(sizes) / room)):
        loads = np.zeros(count)
        passes: list[list[int]] = [[] for _ in range(count)]
        for sequences, size in zip(members, sizes, strict=True):
            passes[emptiest := loads.argmin()].extend(sequences)
            loads[emptiest] += size
        if loads.max() <= room:
            break
    return [np.array(each) for each in passes]


def _few_trained_parameters(model: Any) -> list[Tensor]:
    """Returns the parameters that train if a second copy of their gradients is cheap, and otherwise none."""
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    are_few = sum(weight.numel() for weight in trained) < MOST_TRAINED_SHARE_FOR_PASSES * model.num_parameters()
    return [differentiable(weight) for weight in trained] if are_few else []
