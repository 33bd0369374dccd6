"""The forward pass of BERT, RoBERTa, XLM-R and DistilBERT on sequences laid end to end.

It runs on the stock model's own modules, so weights, freezing and export are untouched. Only attention sees
padding, and little of it. In the last layer, only the tokens that the head reads go on.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.models.dropout import add_dropped, dropout
from train_entry.models.packed_bert.attention import Attention
from train_entry.models.tokens import Tokens, sent, spans

_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert")
_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")
_STOCK = {family + head for family in _FAMILIES for head in _HEADS}


def is_known(model: Any) -> bool:
    kind = type(model)
    is_stock = kind.__name__ in _STOCK and kind.__module__.startswith("transformers.")
    return is_stock and not getattr(model.config, "is_decoder", False)


def can_pack(model: Any) -> bool:
    # A model that is spread over devices needs the hooks on its own forward pass.
    return is_known(model) and not getattr(model, "is_spread", False)


@dataclass(frozen=True)
class _Layer:
    projections: tuple[nn.Linear, nn.Linear, nn.Linear]
    weights_dropout: nn.Dropout
    mixer: nn.Linear
    mixer_dropout: nn.Dropout | None
    mixer_norm: nn.Module
    expand: nn.Linear
    activation: Callable[[Tensor], Tensor]
    contract: nn.Linear
    contract_dropout: nn.Dropout
    contract_norm: nn.Module
    heads: int
    recomputed: bool
    compiled: bool

    def __call__(self, states: Tensor, attention: Attention, rows: Tensor | None) -> Tensor:
        kept = states if rows is None else states.index_select(0, rows)
        sources = (states if attention.rows is None else kept, states, states)
        queries, keys, values = (
            project(source).unflatten(1, (self.heads, -1))
            for project, source in zip(self.projections, sources, strict=True)
        )
        mixed = attention(queries, keys, values, self.weights_dropout).flatten(1)
        if rows is not None and attention.rows is None:
            mixed = mixed.index_select(0, rows)
        return (_compiled_rest() if self.compiled else _rest)(self, kept, mixed)


def _rest(layer: _Layer, states: Tensor, mixed: Tensor) -> Tensor:
    """What follows attention. It treats each token alone, so one compiled graph serves every batch and layer."""
    states = layer.mixer_norm(add_dropped(states, layer.mixer(mixed), layer.mixer_dropout))
    update = layer.contract(layer.activation(layer.expand(states)))
    return layer.contract_norm(add_dropped(states, update, layer.contract_dropout))


@functools.cache
def _compiled_rest() -> Callable[[_Layer, Tensor, Tensor], Tensor]:
    return torch.compile(_rest, dynamic=True)


def packed_states(encoder: Any, tokens: Tokens, rows: Tensor | None = None) -> Iterator[Tensor]:
    """The embeddings, then each layer's output. The last of these has only `rows`, if they are given."""
    attention = last = Attention(tokens.lengths, tokens.ids.device)
    # Sorting the rows into sequences would make the host wait for a GPU.
    if rows is not None and rows.is_cpu and len(rows):
        last = Attention(tokens.lengths, tokens.ids.device, rows)
    states, layers = _embed(encoder.embeddings, tokens), _layers(encoder)
    yield states if layers or rows is None else states[rows]
    for layer in layers:
        arguments = (states, last, rows) if layer is layers[-1] else (states, attention, None)
        states = checkpoint(layer, *arguments, use_reentrant=False) if layer.recomputed else layer(*arguments)
        yield states


def last_states(model: Any, tokens: Tokens, rows: Tensor) -> Tensor:
    return collections.deque(packed_states(model.base_model, tokens, rows), maxlen=1)[0]


def packed_head(model: Any, states: Tensor) -> Tensor:
    """The logits from the last states: of each sequence's first token, for a sequence classifier."""
    if not hasattr(model, "classifier"):
        features, projection = vocabulary_head(model, states)
        return projection(features)
    if not isinstance(model.classifier, nn.Linear):
        return model.classifier(states[:, None])
    if hasattr(model, "pre_classifier"):
        states = model.pre_classifier(states).relu()
    elif getattr(model.base_model, "pooler", None):
        states = model.base_model.pooler(states[:, None])
    return model.classifier(dropout(states, model.dropout))


def vocabulary_head(model: Any, states: Tensor) -> tuple[Tensor, nn.Linear]:
    """A masked LM's last layer, after what goes into it."""
    if hasattr(model, "cls"):
        return model.cls.predictions.transform(states), model.cls.predictions.decoder
    if hasattr(model, "lm_head"):
        return model.lm_head.layer_norm(functional.gelu(model.lm_head.dense(states))), model.lm_head.decoder
    return model.vocab_layer_norm(model.activation(model.vocab_transform(states))), model.vocab_projector


def _embed(block: Any, tokens: Tokens) -> Tensor:
    ids, first = tokens.ids, block.position_embeddings.padding_idx
    if first is None:
        positions = sent(spans(np.zeros_like(tokens.lengths), tokens.lengths), ids.device)
    else:  # RoBERTa counts from behind its padding id, and skips that id where a text holds it
        counted = ids != first
        total = counted.cumsum(0)
        starts = sent(np.repeat(tokens.starts, tokens.lengths), ids.device)
        positions = (total - (total - counted.long())[starts]) * counted + first
    table = block.word_embeddings
    # A sparse gradient is added to the step's dense one row by row, with no table-sized temporary.
    sparse = table.sparse or (ids.is_cpu and table.weight.grad is not None)
    states = functional.embedding(ids, table.weight, table.padding_idx, sparse=sparse)
    if types := getattr(block, "token_type_embeddings", None):
        states = states + (types.weight[0] if tokens.types is None else types(tokens.types))
    return dropout(block.LayerNorm(states + block.position_embeddings(positions)), block.dropout)


def _layers(encoder: Any) -> list[_Layer]:
    def of(layer: Any) -> _Layer:
        recomputed = layer.gradient_checkpointing and layer.training
        shared = (encoder.config.num_attention_heads, recomputed, getattr(layer, "is_compiled", False))
        if hasattr(layer, "ffn"):
            own, forward = layer.attention, layer.ffn
            attention = ((own.q_lin, own.k_lin, own.v_lin), own.dropout, own.out_lin, None, layer.sa_layer_norm)
            return _Layer(
                *attention,
                forward.lin1,
                forward.activation,
                forward.lin2,
                forward.dropout,
                layer.output_layer_norm,
                *shared,
            )
        own, mixed, inner, outer = layer.attention.self, layer.attention.output, layer.intermediate, layer.output
        attention = ((own.query, own.key, own.value), own.dropout, mixed.dense, mixed.dropout, mixed.LayerNorm)
        return _Layer(
            *attention, inner.dense, inner.intermediate_act_fn, outer.dense, outer.dropout, outer.LayerNorm, *shared
        )

    return [of(layer) for layer in (encoder.transformer if hasattr(encoder, "transformer") else encoder.encoder).layer]
