"""The forward pass of BERT, RoBERTa, XLM-R and DistilBERT on packed sequences.

It runs on the stock model's own modules, so weights, freezing and export are untouched. Only attention sees padding,
and little of it. The last layer computes only the tokens that the head reads.
"""

import collections
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.models.adaptations import Adaptations
from train_entry.models.dropout import dropout
from train_entry.models.packed_bert.attention import PackedAttention
from train_entry.models.packed_bert.layer import packed_layers
from train_entry.models.text.tokens import Tokens, array_to_device, concat_ranges

_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert")
_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")
_STOCK_CLASSES = {family + head for family in _FAMILIES for head in _HEADS}


def is_stock_bert(model: Any) -> bool:
    """Tells whether the model is one of transformers' own encoders whose forward pass this module reproduces."""
    model_class = type(model)
    is_stock = model_class.__name__ in _STOCK_CLASSES and model_class.__module__.startswith("transformers.")
    return is_stock and not getattr(model.config, "is_decoder", False)


def can_pack(model: Any, adaptations: Adaptations) -> bool:
    """Tells whether the packed forward pass may replace the model's own. It would skip the hooks of a device map."""
    return is_stock_bert(model) and not adaptations.has_device_map and _has_plain_projection(model)


def packed_states(encoder: Any, tokens: Tokens, rows: Tensor | None, adaptations: Adaptations) -> Iterator[Tensor]:
    """Yields the embeddings and then each layer's output, as (tokens, hidden_size).

    With `rows`, the last of these is (rows, hidden_size), for the tokens at those indices.
    """
    attention = last_attention = PackedAttention(tokens.lengths, tokens.ids.device)
    # On a GPU all tokens keep their queries: sorting the rows into sequences would make the host wait.
    if rows is not None and rows.is_cpu and len(rows):
        last_attention = attention.with_queries_at(rows)
    states = _embed(encoder.embeddings, tokens)
    layers = packed_layers(encoder, adaptations)
    yield states if layers or rows is None else states[rows]
    for layer in layers:
        arguments = (states, last_attention, rows) if layer is layers[-1] else (states, attention, None)
        if layer.gradient_checkpointing:
            states = checkpoint(layer, *arguments, use_reentrant=False)
        else:
            states = layer(*arguments)
        yield states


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


def _has_plain_projection(model: Any) -> bool:
    """Tells whether a masked LM's projection is a bare layer in fp32. One with trained rows or in bf16 runs padded."""
    projection = model.get_output_embeddings()
    return projection is None or (type(projection) is nn.Linear and projection.weight.dtype != torch.bfloat16)


def _embed(embeddings: Any, tokens: Tokens) -> Tensor:
    """Returns the output of the embedding block, as (tokens, hidden_size)."""
    ids, padding_idx = tokens.ids, embeddings.position_embeddings.padding_idx
    if padding_idx is None:
        positions = array_to_device(concat_ranges(np.zeros_like(tokens.lengths), tokens.lengths), ids.device)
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
