"""One forward pass of generation, in which the stock modules run on packed tokens, and attend to a KV cache."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from train_entry.models.adaptations import Adaptations
from train_entry.models.generation.attention import CachedAttention, Span
from train_entry.models.generation.cache import KVCache
from train_entry.models.generation.rows import Row
from train_entry.models.generation.settings import without_router_logits
from train_entry.models.language.attention import PACKED, attention_implementation
from train_entry.models.language.decoder import can_pack_decoder
from train_entry.models.language.encoder_decoder import (
    can_pack_encoder_decoder,
    decoder_states,
    encoder_states,
    last_position_bias,
)
from train_entry.models.language.head import head_inputs, separate_head
from train_entry.models.language.linear_attention import LINEAR_ATTENTION_DECODERS
from train_entry.models.text.tokens import Tokens, array_to_device


class Chunk(NamedTuple):
    """The tokens of a row that a pass adds to the cache: those from `row.cached` up to `end`."""

    row: Row
    end: int

    @property
    def size(self) -> int:
        return self.end - self.row.cached


def can_use_cache(model: Any, adaptations: Adaptations) -> bool:
    """Tells whether `next_logits` gives this model's own results. It has no place for a recurrent layer's state."""
    if model.config.is_encoder_decoder:
        return adaptations.may_pack and can_pack_encoder_decoder(model)
    is_recurrent = model.config.get_text_config(decoder=True).model_type in LINEAR_ATTENTION_DECODERS
    return adaptations.may_pack and can_pack_decoder(model) and not is_recurrent


def next_logits(model: Any, cache: KVCache, chunks: Sequence[Chunk]) -> tuple[list[Row], Tensor | None]:
    """Runs the chunks. Returns the rows whose tokens are then all in the cache, and their logits for the next token."""
    chunks = sorted(chunks, key=lambda chunk: (chunk.size > 1, -chunk.end))  # as `CachedAttention` wants them
    run = _encoder_decoder_features if model.config.is_encoder_decoder else _decoder_features
    features, last_tokens = run(model, cache, chunks)
    for row, end in chunks:
        row.cached = end
    ready = [index for index, (row, end) in enumerate(chunks) if end == row.length]
    if not ready:
        return [], None
    features = features.index_select(0, array_to_device(last_tokens[ready], features.device))
    return [chunks[index].row for index in ready], separate_head(model).logits(features)


def _decoder_features(model: Any, cache: KVCache, chunks: Sequence[Chunk]) -> tuple[Tensor, np.ndarray]:
    """Returns the head's inputs, and the index of each chunk's last token among them."""
    device = model.device
    ids = np.concatenate([row.history()[row.cached : end] for row, end in chunks])
    positions = np.concatenate([np.arange(row.cached, end) for row, end in chunks])
    new_slots = np.concatenate([row.slots[row.cached : end] for row, end in chunks])
    spans = [Span(chunk.row.slots[: chunk.end], chunk.size) for chunk in chunks]
    with attention_implementation([model.get_decoder().config], PACKED):
        features = head_inputs(
            model,
            input_ids=array_to_device(ids[None], device),
            position_ids=array_to_device(positions[None], device),
            causal_attention=CachedAttention(cache, new_slots, spans, device),
            use_cache=False,
            **without_router_logits(model),
        )
    return features, np.cumsum([chunk.size for chunk in chunks]) - 1


def _encoder_decoder_features(model: Any, cache: KVCache, chunks: Sequence[Chunk]) -> tuple[Tensor, np.ndarray]:
    """Does the same for an encoder-decoder. A chunk has one token of the decoder, and at first the whole prompt."""
    device, rows = model.device, [chunk.row for chunk in chunks]
    source_slots = np.empty(0, np.int64)
    if fresh := [row for row in rows if not row.cached]:
        ids = array_to_device(np.concatenate([row.prompt for row in fresh]), device)
        memory = encoder_states(model, Tokens(ids, np.array([len(row.prompt) for row in fresh])))
        source_slots = np.concatenate([row.slots[: len(row.prompt)] for row in fresh])
    else:  # the layers cannot project an empty tensor, so they get one token, which is not stored
        memory = torch.zeros(1, 1, model.config.d_model, dtype=model.dtype, device=device)
    to_sources = CachedAttention(cache, source_slots, [Span(row.slots[: len(row.prompt)], 1) for row in rows], device)

    spans = [Span(row.slots[len(row.prompt) : row.length], 1) for row in rows]
    positions = np.array([len(row.new) for row in rows])
    bias = last_position_bias(model.get_decoder(), int(positions.max()) + 1)
    own = CachedAttention(cache, np.array([span.slots[-1] for span in spans]), spans, device, bias)
    ids = array_to_device(np.array([row.history()[-1] for row in rows]), device)
    return decoder_states(model, ids, positions, memory, own, to_sources), np.arange(len(rows))
