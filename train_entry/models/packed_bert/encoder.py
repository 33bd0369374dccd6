"""The forward pass of BERT, RoBERTa, XLM-R and DistilBERT on packed sequences.

It runs on the stock model's own modules, so weights, freezing and export are untouched. Only attention sees padding,
and little of it. The last layer computes only the tokens that the head reads.
"""

import collections
import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_traced, is_watched
from train_entry.models.adaptations import Adaptations
from train_entry.models.kernels.dropout import add_dropped, dropout
from train_entry.models.kernels.onednn import filler_count
from train_entry.models.kernels.projections import after_activation, joined
from train_entry.models.packed_bert.attention import PackedAttention
from train_entry.models.text.tokens import Tokens, array_to_device, positions_in

_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert")
_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")
_STOCK_CLASSES = {family + head for family in _FAMILIES for head in _HEADS}


def is_stock_bert(model: Any) -> bool:
    """Tells whether the model is one of transformers' own encoders whose forward pass this module reproduces."""
    model_class = type(model)
    is_stock = model_class.__name__ in _STOCK_CLASSES and model_class.__module__.startswith("transformers.")
    return is_stock and not getattr(model.config, "is_decoder", False)


def can_pack(model: Any, adaptations: Adaptations) -> bool:
    """Tells whether the packed forward pass may replace the model's own."""
    return is_stock_bert(model) and adaptations.may_pack and _has_plain_projection(model)


def packed_states(encoder: Any, tokens: Tokens, rows: Tensor | None, adaptations: Adaptations) -> Iterator[Tensor]:
    """Yields the embeddings and then each layer's output, as (tokens, hidden_size).

    With `rows`, the last of these is (rows, hidden_size), for the tokens at those indices.
    """
    states = _embed(encoder.embeddings, tokens)
    blocks = encoder.transformer.layer if hasattr(encoder, "transformer") else encoder.encoder.layer
    layers = [PackedLayer(block, encoder.config.num_attention_heads, adaptations) for block in blocks]
    yield states if layers or rows is None else states[rows]

    count, width = states.shape
    last_count, fillers = count if rows is None else len(rows), filler_count(tokens.ids, width)
    states = functional.pad(states, (0, 0, 0, fillers)) if fillers else states
    attention = last_attention = PackedAttention(_with_filler_sequences(tokens.lengths, fillers), states.device)
    # On a GPU all tokens keep their queries: sorting the rows into sequences would make the host wait.
    if rows is not None and rows.is_cpu and len(rows):
        # The fillers repeat rows from all over the batch, so that no sequence gets many more queries.
        repeated = np.linspace(0, len(rows) - 1, filler_count(rows, width), dtype=np.int64)
        rows = torch.cat([rows, rows[repeated]])
        last_attention = attention.with_queries_at(rows)
    for layer in layers:
        arguments = (states, last_attention, rows) if layer is layers[-1] else (states, attention, None)
        if layer.block.gradient_checkpointing and layer.block.training:
            states = layer.block._gradient_checkpointing_func(layer, *arguments)
        else:
            states = layer(*arguments)
        yield states[: last_count if layer is layers[-1] else count]


def last_states(model: Any, tokens: Tokens, rows: Tensor, adaptations: Adaptations) -> Tensor:
    """Returns the last layer's output for the tokens at `rows`, as (rows, hidden_size)."""
    return collections.deque(packed_states(model.base_model, tokens, rows, adaptations), maxlen=1)[0]


def packed_head(model: Any, states: Tensor) -> Tensor:
    """Returns the logits, (rows, classes), from the last states, (rows, hidden_size).

    A sequence classifier takes the state of each sequence's first token.
    """
    if not hasattr(model, "classifier"):  # a masked LM
        features, projection = vocabulary_head(model, states)
        return projection(features)
    if hasattr(model.classifier, "out_proj"):  # RoBERTa's sequence classifier
        return model.classifier(states[:, None])
    if hasattr(model, "pre_classifier"):  # DistilBERT's
        states = model.pre_classifier(states).relu()
    elif getattr(model.base_model, "pooler", None):  # BERT's
        states = model.base_model.pooler(states[:, None])
    return model.classifier(dropout(states, model.dropout))


def vocabulary_head(model: Any, states: Tensor) -> tuple[Tensor, nn.Linear]:
    """Returns the input of a masked LM's projection to the vocabulary, (rows, hidden_size), and that projection."""
    if hasattr(model, "cls"):  # BERT
        return model.cls.predictions.transform(states), model.cls.predictions.decoder
    if hasattr(model, "lm_head"):  # RoBERTa and XLM-R
        return model.lm_head.layer_norm(functional.gelu(model.lm_head.dense(states))), model.lm_head.decoder
    return model.vocab_layer_norm(model.activation(model.vocab_transform(states))), model.vocab_projector


def _with_filler_sequences(lengths: np.ndarray, fillers: int) -> np.ndarray:
    """Adds the lengths of sequences that hold so many filler rows, and are no longer than the usual one."""
    return np.append(lengths, np.bincount(np.arange(fillers) // max(1, int(lengths.mean()))))


def _has_plain_projection(model: Any) -> bool:
    """Tells whether a masked LM's projection is a bare layer. One with trained rows runs padded."""
    projection = model.get_output_embeddings()
    return projection is None or type(projection) is nn.Linear


def _embed(embeddings: Any, tokens: Tokens) -> Tensor:
    """Returns the output of the embedding block, as (tokens, hidden_size)."""
    ids, padding_idx = tokens.ids, embeddings.position_embeddings.padding_idx
    if padding_idx is None:
        positions = array_to_device(positions_in(tokens.lengths), ids.device)
    else:  # RoBERTa's positions start after its padding id, and a token with that id is not counted
        counted = ids != padding_idx
        running_count = counted.cumsum(0)
        starts = array_to_device(np.repeat(tokens.starts, tokens.lengths), ids.device)
        positions = (running_count - (running_count - counted.long())[starts]) * counted + padding_idx
    table = embeddings.word_embeddings
    if isinstance(table, nn.Embedding):
        # A sparse gradient is added to the step's dense one row by row, with no table-sized temporary.
        sparse = table.sparse or (ids.is_cpu and table.weight.grad is not None)
        states = functional.embedding(ids, table.weight, table.padding_idx, sparse=sparse)
    else:  # peft's wrapper, in which some rows train
        states = table(ids)
    if type_embeddings := getattr(embeddings, "token_type_embeddings", None):
        states = states + (type_embeddings.weight[0] if tokens.types is None else type_embeddings(tokens.types))
    return dropout(embeddings.LayerNorm(states + embeddings.position_embeddings(positions)), embeddings.dropout)


class PackedLayer:
    """The modules of a BERT or DistilBERT layer under common names, and the forward pass through them."""

    def __init__(self, block: Any, heads: int, adaptations: Adaptations) -> None:
        self.block = block
        self.heads = heads
        self.adaptations = adaptations
        if hasattr(block, "ffn"):  # DistilBERT
            self.q_proj = block.attention.q_lin
            self.k_proj = block.attention.k_lin
            self.v_proj = block.attention.v_lin
            self.attention_dropout = block.attention.dropout
            self.out_proj = block.attention.out_lin
            self.out_dropout = None
            self.attention_norm = block.sa_layer_norm
            self.up_proj = block.ffn.lin1
            self.activation = block.ffn.activation
            self.down_proj = block.ffn.lin2
            self.mlp_dropout = block.ffn.dropout
            self.mlp_norm = block.output_layer_norm
        else:
            self.q_proj = block.attention.self.query
            self.k_proj = block.attention.self.key
            self.v_proj = block.attention.self.value
            self.attention_dropout = block.attention.self.dropout
            self.out_proj = block.attention.output.dense
            self.out_dropout = block.attention.output.dropout
            self.attention_norm = block.attention.output.LayerNorm
            self.up_proj = block.intermediate.dense
            self.activation = block.intermediate.intermediate_act_fn
            self.down_proj = block.output.dense
            self.mlp_dropout = block.output.dropout
            self.mlp_norm = block.output.LayerNorm

    def __call__(self, hidden_states: Tensor, attention: PackedAttention, rows: Tensor | None) -> Tensor:
        """Maps (tokens, hidden_size) to the same shape, or with `rows` to (rows, hidden_size) for those tokens."""
        if sharding := self.adaptations.sharding:
            return sharding.call_in_block(self.block, self._forward, hidden_states, attention, rows)
        return self._forward(hidden_states, attention, rows)

    def _forward(self, hidden_states: Tensor, attention: PackedAttention, rows: Tensor | None) -> Tensor:
        residual = hidden_states if rows is None else hidden_states.index_select(0, rows)
        all_tokens_query = attention.query_rows is None
        if self.k_proj.weight.is_mkldnn:  # packed weights cannot be joined, and their outputs need not be
            query = self.q_proj(hidden_states if all_tokens_query else residual).unflatten(1, (self.heads, -1))
            key, value = (each(hidden_states).unflatten(1, (self.heads, -1)) for each in (self.k_proj, self.v_proj))
        elif all_tokens_query:
            states = joined((self.q_proj, self.k_proj, self.v_proj), hidden_states)
            query, key, value = states.unflatten(1, (3, self.heads, -1)).unbind(1)
        else:
            query = self.q_proj(residual).unflatten(1, (self.heads, -1))
            key, value = joined((self.k_proj, self.v_proj), hidden_states).unflatten(1, (2, self.heads, -1)).unbind(1)
        attention_output = attention(query, key, value, self.attention_dropout).flatten(1)
        if rows is not None and all_tokens_query:
            attention_output = attention_output.index_select(0, rows)
        after_attention = _compiled_after_attention() if self.adaptations.is_compiled else _after_attention
        return after_attention(self, residual, attention_output)


def _after_attention(layer: PackedLayer, residual: Tensor, attention_output: Tensor) -> Tensor:
    """Runs the output projection and the MLP. They treat each token alone, so one compiled graph serves all batches."""
    hidden_states = layer.attention_norm(add_dropped(residual, layer.out_proj(attention_output), layer.out_dropout))
    mlp_output = _down_projection(layer, layer.up_proj(hidden_states))
    return layer.mlp_norm(add_dropped(hidden_states, mlp_output, layer.mlp_dropout))


def _down_projection(layer: PackedLayer, values: Tensor) -> Tensor:
    """Applies the activation and the MLP's second layer. On CPU, GELU's output is computed again instead of kept."""
    is_wanted = values.is_cpu and values.requires_grad and not is_traced()
    if is_wanted and getattr(layer.activation, "act", None) is functional.gelu and not is_watched(layer.activation):
        output = after_activation(layer.down_proj, _Gelu(), values)
        if output is not None:
            return output
    stock: Tensor = layer.down_proj(layer.activation(values))
    return stock


class _Gelu:
    """GELU, as an `Activation`."""

    def __call__(self, values: Tensor) -> Tensor:
        return functional.gelu(values)

    def with_backward(self, values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        return self(values), lambda grad: torch.ops.aten.gelu_backward(grad, values)


@functools.cache
def _compiled_after_attention() -> Callable[[PackedLayer, Tensor, Tensor], Tensor]:
    return torch.compile(_after_attention, dynamic=True)
