"""Runs a transformers model on `Tokens`: packed where that is known to be equal, else padded in groups by length."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.grouping import Groups, group_by_length, laid_out
from train_entry.models.packed_bert.encoder import can_pack, last_states, packed_head, packed_states
from train_entry.models.padding import head_reads_padding, sees_padding
from train_entry.models.tokens import Tokens, sent

# Here each group is a pass through the whole model, so fewer pay.
_TOLERATED_PADDING = {"cpu": 256, "cuda": 4096}


def sequence_logits(model: Any, tokens: Tokens) -> Tensor:
    """One row for each sequence, from a model with a classification head."""
    if can_pack(model):
        return token_logits(model, tokens, sent(tokens.starts, tokens.ids.device))[0]
    settings = _settings(model)
    # XLNet's head reads the last place, and its positions are relative, so it is padded on the left.
    on_the_left = settings["model_type"] == "xlnet" and settings["summary_type"] == "last"
    if getattr(model.config, "pad_token_id", 0) is None:  # a decoder then refuses a batch of several sequences
        groups = laid_out(list(np.arange(len(tokens.lengths))[:, None]), tokens.lengths, tokens.ids.device)
    else:
        groups = _groups(model, tokens, may_pad=on_the_left or not head_reads_padding(settings))
    batches = _padded(model, tokens, groups)
    logits = torch.cat([model(**(_padding_first(inputs) if on_the_left else inputs)).logits for inputs in batches])
    return logits[np.argsort(np.concatenate(groups.members))]


def token_logits(model: Any, tokens: Tokens, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the last states of the tokens at `rows`. The head runs on those alone."""
    if can_pack(model):
        states = last_states(model, tokens, rows)
        return packed_head(model, states), states

    groups, start = _groups(model, tokens), 0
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
    groups = _groups(encoder, tokens)
    outputs = [
        encoder(**inputs, output_hidden_states=True).hidden_states for inputs in _padded(encoder, tokens, groups)
    ]
    return [groups.join([output[layer] for output in outputs]) for layer in layers]


def padding_id(model: Any) -> int:
    return getattr(model.config, "pad_token_id", 0) or 0


def _settings(model: Any) -> dict[str, Any]:
    """Returns the config values that decide how to pad. Copying the whole config for each batch would be slow."""
    return {name: getattr(model.config, name, None) for name in ("model_type", "summary_type")}


def _groups(model: Any, tokens: Tokens, may_pad: bool = True) -> Groups:
    """Groups the sequences by length. A model that would see padding gets groups of one length each."""
    device = tokens.ids.device
    tolerated = _TOLERATED_PADDING[device.type] if may_pad and not sees_padding(_settings(model)) else 0
    return group_by_length(tokens.lengths, tolerated, device)


def _padding_first(inputs: dict[str, Tensor]) -> dict[str, Tensor]:
    order = inputs["attention_mask"].argsort(dim=1, stable=True)
    return {name: values.gather(1, order) for name, values in inputs.items()}


def _padded(model: Any, tokens: Tokens, groups: Groups) -> Iterator[dict[str, Tensor]]:
    types = [] if tokens.types is None else groups.split(tokens.types)
    for index, (ids, real) in enumerate(zip(groups.split(tokens.ids), groups.real, strict=True)):
        inputs = {"input_ids": ids.where(real, padding_id(model)), "attention_mask": real.long()}
        yield inputs | ({"token_type_ids": types[index]} if types else {})
