"""Runs an encoder-decoder up to its head: packed for T5 and BART, and otherwise padded."""

from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.adaptations import Adaptations
from train_entry.models.dropout import dropped
from train_entry.models.forward import padded_inputs, padded_layout
from train_entry.models.grouping import make_layout
from train_entry.models.language.attention import PACKED, SequenceAttention, attention_implementation
from train_entry.models.language.cross_entropy import Head
from train_entry.models.language.head import padded_features, separate_head
from train_entry.models.text.tokens import Tokens, array_to_device, concat_ranges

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
    encoder, decoder = model.get_encoder(), model.get_decoder()
    is_t5 = hasattr(encoder, "block")
    run = _t5_stack if is_t5 else _bart_stack
    with attention_implementation([encoder.config, decoder.config], PACKED):
        memory = run(encoder, sources, None, None).index_select(1, memory_rows)
        to_sources = SequenceAttention(decoder_inputs.lengths, memory_lengths, memory.device)
        states = run(decoder, decoder_inputs, memory, to_sources).squeeze(0)
    # mT5 lacks the key, and never scales.
    return states * model.model_dim**-0.5 if getattr(model.config, "scale_decoder_outputs", False) else states


def _t5_stack(stack: Any, tokens: Tokens, memory: Tensor | None, to_sources: SequenceAttention | None) -> Tensor:
    """Runs the encoder or, given its output as `memory`, the decoder. Returns (1, tokens, hidden_size)."""
    first = stack.block[0].layer[0].SelfAttention
    own = SequenceAttention(tokens.lengths, tokens.lengths, tokens.ids.device, bias=lambda n: first.compute_bias(n, n))
    states = stack.dropout(stack.embed_tokens(tokens.ids[None]))
    # Without one, a block would make a bias for all pairs of tokens in the batch.
    unused_bias = states.new_zeros(())
    for block in stack.block:
        states = block(states, None, unused_bias, memory, None, unused_bias, **_attentions(own, to_sources))[0]
    output: Tensor = stack.dropout(stack.final_layer_norm(states))
    return output


def _bart_stack(stack: Any, tokens: Tokens, memory: Tensor | None, to_sources: SequenceAttention | None) -> Tensor:
    """Does for BART what `_t5_stack` does."""
    ids, lengths = tokens.ids, tokens.lengths
    own = SequenceAttention(lengths, lengths, ids.device)
    positions = array_to_device(concat_ranges(np.zeros_like(lengths), lengths), ids.device)
    states = stack.embed_tokens(ids[None]) + stack.embed_positions(ids, position_ids=positions)
    states = dropped(stack.layernorm_embedding(states), stack.dropout if stack.training else 0.0)
    for layer in stack.layers:
        if not (stack.training and stack.layerdrop and torch.rand([]) < stack.layerdrop):
            states = layer(states, None, *(() if memory is None else (memory,)), **_attentions(own, to_sources))
    output: Tensor = stack.layer_norm(states) if hasattr(stack, "layer_norm") else states  # mBART has one
    return output


def _attentions(own: SequenceAttention, to_sources: SequenceAttention | None) -> dict[str, SequenceAttention]:
    return {"causal_attention": own, "full_attention": to_sources} if to_sources else {"full_attention": own}
