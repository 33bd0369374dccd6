"""Runs a transformers model on `Tokens`: packed where that is known to be equal, else padded in groups by length."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.grouping import Groups, group_by_length
from train_entry.models.packed import can_pack, last_states, packed_head, packed_states
from train_entry.models.tokens import Tokens, sent

# Here each group is a pass through the whole model, so fewer pay.
_TOLERATED_PADDING = {"cpu": 256, "cuda": 4096}


def sequence_logits(model: Any, tokens: Tokens) -> Tensor:
    """One row for each sequence, from a model with a classification head."""
    if can_pack(model):
        return token_logits(model, tokens, sent(tokens.starts, tokens.ids.device))[0]
    groups = _groups(tokens)
    logits = torch.cat([model(**inputs).logits for inputs in _padded(model, tokens, groups)])
    return logits[np.argsort(np.concatenate(groups.members))]


def token_logits(model: Any, tokens: Tokens, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the last states of the tokens at `rows`. The head runs on those alone."""
    if can_pack(model):
        states = last_states(model, tokens, rows)
        return packed_head(model, states), states

    groups, start = _groups(tokens), 0
    places, order = groups.packed[rows].sort()
    kept: list[Tensor] = []
    logits = []
    for inputs in _padded(model, tokens, groups):
        end = start + inputs["input_ids"].numel()
        own, start = places[(start <= places) & (places < end)] - start, end

        def keep_rows(encoder: Any, arguments: Any, output: Any, own: Tensor = own) -> None:
            kept.append(output.last_hidden_state.flatten(0, 1)[own])
            output.last_hidden_state = kept[-1][None]

        with model.base_model.register_forward_hook(keep_rows):
            logits.append(model(**inputs).logits[0])
    return torch.cat(logits)[order.argsort()], torch.cat(kept)[order.argsort()]


def layer_states(encoder: Any, tokens: Tokens, layers: Sequence[int]) -> list[Tensor]:
    """For each of `layers`, one row for each token. Layer 0 is the embeddings."""
    if can_pack(encoder):
        states = list(itertools.islice(packed_states(encoder, tokens), max(layers) + 1))
        return [states[layer] for layer in layers]
    groups = _groups(tokens)
    outputs = [
        encoder(**inputs, output_hidden_states=True).hidden_states for inputs in _padded(encoder, tokens, groups)
    ]
    return [groups.join([output[layer] for output in outputs]) for layer in layers]


def padding_id(model: Any) -> int:
    return getattr(model.config, "pad_token_id", 0) or 0


def _groups(tokens: Tokens) -> Groups:
    return group_by_length(tokens.lengths, _TOLERATED_PADDING[tokens.ids.device.type], tokens.ids.device)


def _padded(model: Any, tokens: Tokens, groups: Groups) -> Iterator[dict[str, Tensor]]:
    types = [] if tokens.types is None else groups.split(tokens.types)
    for index, (ids, real) in enumerate(zip(groups.split(tokens.ids), groups.real, strict=True)):
        inputs = {"input_ids": ids.where(real, padding_id(model)), "attention_mask": real.long()}
        yield inputs | ({"token_type_ids": types[index]} if types else {})
