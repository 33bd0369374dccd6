"""Runs a transformers model on `Tokens`."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from train_entry.models.tokens import Tokens


def sequence_logits(model: Any, tokens: Tokens) -> Tensor:
    """One row for each sequence, from a model with a classification head."""
    logits: Tensor = model(**_padded(model, tokens)).logits
    return logits


def token_logits(model: Any, tokens: Tokens, rows: Tensor) -> tuple[Tensor, Tensor]:
    """The logits and the last states of the tokens at `rows`. The head runs on those alone."""
    inputs = _padded(model, tokens)
    places = inputs["attention_mask"].flatten().nonzero()[rows, 0]
    kept: list[Tensor] = []

    def keep_rows(encoder: Any, arguments: Any, output: Any) -> None:
        kept.append(output.last_hidden_state.flatten(0, 1)[places])
        output.last_hidden_state = kept[0][None]

    with model.base_model.register_forward_hook(keep_rows):
        return model(**inputs).logits[0], kept[0]


def layer_states(encoder: Any, tokens: Tokens, layers: Sequence[int]) -> list[Tensor]:
    """For each of `layers`, one row for each token. Layer 0 is the embeddings."""
    inputs = _padded(encoder, tokens)
    states = encoder(**inputs, output_hidden_states=True).hidden_states
    return [states[layer][inputs["attention_mask"].bool()] for layer in layers]


def _padded(model: Any, tokens: Tokens) -> dict[str, Tensor]:
    lengths = torch.from_numpy(tokens.lengths)
    real = (torch.arange(int(lengths.max())) < lengths[:, None]).to(tokens.ids.device)

    def pad(values: Tensor, filler: int) -> Tensor:
        return values.new_full(real.shape, filler).masked_scatter_(real, values)

    inputs = {
        "input_ids": pad(tokens.ids, getattr(model.config, "pad_token_id", 0) or 0),
        "attention_mask": real.long(),
    }
    return inputs if tokens.types is None else inputs | {"token_type_ids": pad(tokens.types, 0)}
