"""One encoder layer on packed sequences, made of the stock layer's own modules."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.models.adaptations import Adaptations
from train_entry.models.dropout import add_dropped
from train_entry.models.packed_bert.attention import PackedAttention


@dataclass(frozen=True)
class PackedLayer:
    """The modules of a BERT or DistilBERT layer under common names, and the forward pass through them."""

    block: nn.Module
    q_proj: nn.Linear
    k_proj: nn.Linear
    v_proj: nn.Linear
    attention_dropout: nn.Dropout
    out_proj: nn.Linear
    out_dropout: nn.Dropout | None
    attention_norm: nn.Module
    up_proj: nn.Linear
    activation: Callable[[Tensor], Tensor]
    down_proj: nn.Linear
    mlp_dropout: nn.Dropout
    mlp_norm: nn.Module
    heads: int
    gradient_checkpointing: bool
    adaptations: Adaptations

    def __call__(self, hidden_states: Tensor, attention: PackedAttention, rows: Tensor | None) -> Tensor:
        """Maps (tokens, hidden_size) to the same shape, or with `rows` to (rows, hidden_size) for those tokens."""
        if sharding := self.adaptations.sharding:
            return sharding.call_in_block(self.block, self._forward, hidden_states, attention, rows)
        return self._forward(hidden_states, attention, rows)

    def _forward(self, hidden_states: Tensor, attention: PackedAttention, rows: Tensor | None) -> Tensor:
        residual = hidden_states if rows is None else hidden_states.index_select(0, rows)
        all_tokens_query = attention.query_rows is None
        by_head = (self.heads, -1)
        query = self.q_proj(hidden_states if all_tokens_query else residual).unflatten(1, by_head)
        key = self.k_proj(hidden_states).unflatten(1, by_head)
        value = self.v_proj(hidden_states).unflatten(1, by_head)
        attention_output = attention(query, key, value, self.attention_dropout).flatten(1)
        if rows is not None and all_tokens_query:
            attention_output = attention_output.index_select(0, rows)
        after_attention = _compiled_after_attention() if self.adaptations.is_compiled else _after_attention
        return after_attention(self, residual, attention_output)


def packed_layers(encoder: Any, adaptations: Adaptations) -> list[PackedLayer]:
    """Returns the encoder's layers, with their present training mode."""
    heads = encoder.config.num_attention_heads
    if hasattr(encoder, "transformer"):
        return [_from_distilbert(layer, heads, adaptations) for layer in encoder.transformer.layer]
    return [_from_bert(layer, heads, adaptations) for layer in encoder.encoder.layer]


def _after_attention(layer: PackedLayer, residual: Tensor, attention_output: Tensor) -> Tensor:
    """Runs the output projection and the MLP. They treat each token alone, so one compiled graph serves all batches."""
    hidden_states = layer.attention_norm(add_dropped(residual, layer.out_proj(attention_output), layer.out_dropout))
    mlp_output = layer.down_proj(layer.activation(layer.up_proj(hidden_states)))
    return layer.mlp_norm(add_dropped(hidden_states, mlp_output, layer.mlp_dropout))


@functools.cache
def _compiled_after_attention() -> Callable[[PackedLayer, Tensor, Tensor], Tensor]:
    return torch.compile(_after_attention, dynamic=True)


def _from_bert(layer: Any, heads: int, adaptations: Adaptations) -> PackedLayer:
    self_attention, attention_output = layer.attention.self, layer.attention.output
    return PackedLayer(
        block=layer,
        q_proj=self_attention.query,
        k_proj=self_attention.key,
        v_proj=self_attention.value,
        attention_dropout=self_attention.dropout,
        out_proj=attention_output.dense,
        out_dropout=attention_output.dropout,
        attention_norm=attention_output.LayerNorm,
        up_proj=layer.intermediate.dense,
        activation=layer.intermediate.intermediate_act_fn,
        down_proj=layer.output.dense,
        mlp_dropout=layer.output.dropout,
        mlp_norm=layer.output.LayerNorm,
        heads=heads,
        gradient_checkpointing=layer.gradient_checkpointing and layer.training,
        adaptations=adaptations,
    )


def _from_distilbert(layer: Any, heads: int, adaptations: Adaptations) -> PackedLayer:
    attention, mlp = layer.attention, layer.ffn
    return PackedLayer(
        block=layer,
        q_proj=attention.q_lin,
        k_proj=attention.k_lin,
        v_proj=attention.v_lin,
        attention_dropout=attention.dropout,
        out_proj=attention.out_lin,
        out_dropout=None,
        attention_norm=layer.sa_layer_norm,
        up_proj=mlp.lin1,
        activation=mlp.activation,
        down_proj=mlp.lin2,
        mlp_dropout=mlp.dropout,
        mlp_norm=layer.output_layer_norm,
        heads=heads,
        gradient_checkpointing=layer.gradient_checkpointing and layer.training,
        adaptations=adaptations,
    )
