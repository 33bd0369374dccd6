"""Runs an encoder-decoder up to its head: packed for T5 and BART, and otherwise padded."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.adaptations import Adaptations
from train_entry.models.forward import padded_inputs, padded_layout
from train_entry.models.grouping import make_layout, with_fillers
from train_entry.models.kernels.dropout import dropped
from train_entry.models.kernels.onednn import filler_count
from train_entry.models.kernels.vocabulary import embedded
from train_entry.models.language.attention import PACKED, PackedAttention, SequenceAttention, attention_implementation
from train_entry.models.language.cross_entropy import Head
from train_entry.models.language.head import padded_features, separate_head
from train_entry.models.text.tokens import Tokens, array_to_device, positions_in

PACKED_ENCODER_DECODERS = ("t5", "mt5", "bart", "mbart")


def encoder_decoder_features(
    model: Any, sources: Tokens, targets: Tokens, source_of_target: np.ndarray, adaptations: Adaptations
) -> tuple[Tensor, Tensor, Head | None]:
    """Returns the features that the model computed, the row that predicts each token of `targets`, and their head.

    `targets` are the `labels` that the stock model takes. `source_of_target` has each one's index among `sources`.
    """
    decoder_inputs = Tokens(_shifted(model, targets), targets.lengths)
    lengths = sources.lengths[source_of_target]
    repeated = array_to_device(sources.indices_of(source_of_target), sources.ids.device)
    if can_pack_encoder_decoder(model) and adaptations.may_pack:
        features = _packed_features(model, sources, decoder_inputs, repeated, lengths)
        return features, torch.arange(len(features), device=features.device), separate_head(model)

    sources = Tokens(sources.ids[repeated], lengths)
    layout = padded_layout(model, sources, adaptations)
    target_layout = make_layout(layout.groups, targets.lengths, targets.ids.device)
    pairs = zip(padded_inputs(model, sources, layout), padded_inputs(model, decoder_inputs, target_layout), strict=True)
    groups = [
        source | {f"decoder_{name}": value for name, value in target.items()} | {"use_cache": False}
        for source, target in pairs
    ]
    features, head = padded_features(model, groups, adaptations)
    return features, target_layout.unpad_index, head


def can_pack_encoder_decoder(model: Any) -> bool:
    """Tells whether packed sequences give this model's own results."""
    return type(model).__module__.startswith("transformers.") and model.config.model_type in PACKED_ENCODER_DECODERS


def _shifted(model: Any, targets: Tokens) -> Tensor:
    """Returns the decoder's input ids, packed: each target after a first token, which differs between models."""
    device = targets.ids.device
    if not hasattr(model, "prepare_decoder_input_ids_from_labels"):
        starts = array_to_device(targets.starts, device)
        return targets.ids.roll(1).index_fill_(0, starts, model.config.decoder_start_token_id)
    layout = make_layout([np.arange(len(targets.lengths))], targets.lengths, device)
    labels = layout.pad(targets.ids)[0].where(layout.masks[0], -100)
    return layout.unpad([model.prepare_decoder_input_ids_from_labels(labels=labels)])


def _packed_features(
    model: Any, sources: Tokens, decoder_inputs: Tokens, memory_rows: Tensor, memory_lengths: np.ndarray
) -> Tensor:
    """Returns the head's inputs, as (target tokens, hidden_size).

    `memory_rows` has the indices of each target's source tokens, and `memory_lengths` how many each target has.
    """
    ids, lengths = decoder_inputs.ids, decoder_inputs.lengths
    fillers = filler_count(ids, model.config.d_model)
    memory_rows = with_fillers(memory_rows, filler_count(memory_rows, model.config.d_model))
    memory = encoder_states(model, sources).index_select(1, memory_rows)
    own = SequenceAttention(lengths, lengths, ids.device, bias=position_bias(model.get_decoder()), fillers=fillers)
    to_sources = SequenceAttention(lengths, memory_lengths, ids.device, fillers=fillers)
    states = decoder_states(model, with_fillers(ids, fillers), _positions(lengths, fillers), memory, own, to_sources)
    return states[: len(ids)]


def encoder_states(model: Any, sources: Tokens) -> Tensor:
    """Runs the encoder on packed sources. Returns (1, tokens, hidden_size)."""
    encoder, ids, lengths = model.get_encoder(), sources.ids, sources.lengths
    fillers = filler_count(ids, model.config.d_model)
    own = SequenceAttention(lengths, lengths, ids.device, bias=position_bias(encoder), fillers=fillers)
    states = _run_stack(encoder, with_fillers(ids, fillers), _positions(lengths, fillers), None, full_attention=own)
    return states[:, : len(ids)]


def decoder_states(
    model: Any, ids: Tensor, positions: np.ndarray, memory: Tensor, own: PackedAttention, to_sources: PackedAttention
) -> Tensor:
    """Runs the decoder on packed tokens, with the encoder's states as `memory`. Returns the head's inputs."""
    decoder = model.get_decoder()
    states = _run_stack(decoder, ids, positions, memory, causal_attention=own, full_attention=to_sources).squeeze(0)
    # mT5 lacks the key, and never scales.
    return states * model.model_dim**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else states


def position_bias(stack: Any) -> Callable[[int], Tensor] | None:
    """Returns the function that gives T5's relative position bias for a length, or None for BART."""
    if not _is_t5(stack):
        return None
    return lambda length: stack.block[0].layer[0].SelfAttention.compute_bias(length, length)


def last_position_bias(stack: Any, length: int) -> Tensor | None:
    """Returns the last token's row of `position_bias`, (heads, length), without computing the others."""
    if not _is_t5(stack):
        return None
    bias: Tensor = stack.block[0].layer[0].SelfAttention.compute_bias(1, length, past_seen_tokens=length - 1)
    return bias[0, :, 0]


def _is_t5(stack: Any) -> bool:
    return hasattr(stack, "block")


def _positions(lengths: np.ndarray, fillers: int) -> np.ndarray:
    return np.pad(positions_in(lengths), (0, fillers))


def _run_stack(
    stack: Any, ids: Tensor, positions: np.ndarray, memory: Tensor | None, **attentions: PackedAttention
) -> Tensor:
    """Runs the encoder or, given its output as `memory`, the decoder. Returns (1, tokens, hidden_size)."""
    with attention_implementation([stack.config], PACKED):
        if _is_t5(stack):
            return _t5_stack(stack, ids, memory, attentions)
        return _bart_stack(stack, ids, array_to_device(positions, ids.device), memory, attentions)


def _t5_stack(stack: Any, ids: Tensor, memory: Tensor | None, attentions: dict[str, PackedAttention]) -> Tensor:
    states = stack.dropout(embedded(stack.embed_tokens, ids[None]))
    # Without one, a block would make a bias for all pairs of tokens in the batch.
    unused_bias = states.new_zeros(())
    for block in stack.block:
        states = block(states, None, unused_bias, memory, None, unused_bias, **attentions)[0]
    output: Tensor = stack.dropout(stack.final_layer_norm(states))
    return output


def _bart_stack(
    stack: Any, ids: Tensor, positions: Tensor, memory: Tensor | None, attentions: dict[str, PackedAttention]
) -> Tensor:
    states = stack.embed_tokens(ids[None]) + stack.embed_positions(ids, position_ids=positions)
    states = dropped(stack.layernorm_embedding(states), stack.dropout if stack.training else 0.0)
    for layer in stack.layers:
        if not (stack.training and stack.layerdrop and torch.rand([]) < stack.layerdrop):
            states = layer(states, None, *(() if memory is None else (memory,)), **attentions)
    output: Tensor = stack.layer_norm(states) if hasattr(stack, "layer_norm") else states  # mBART has one
    return output
