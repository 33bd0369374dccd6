"""The forward pass of BERT, RoBERTa, XLM-R and DistilBERT on sequences laid end to end.

It runs on the stock model's own modules, so weights, freezing and export are untouched. Only attention sees
padding, and little of it. After the last attention, only the tokens that the head reads go on.
"""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.models.dropout import add_dropped, dropout, is_active
from train_entry.models.grouping import Groups, group_by_length
from train_entry.models.tokens import Tokens, spans

_FAMILIES = ("Bert", "Roberta", "XLMRoberta", "DistilBert")
_HEADS = ("Model", "ForSequenceClassification", "ForTokenClassification", "ForMaskedLM")
_STOCK = {family + head for family in _FAMILIES for head in _HEADS}
# Each group costs a few operations, which weigh more on a GPU than a few padded places do.
_TOLERATED_PADDING = {"cpu": 96, "cuda": 4096}


def can_pack(model: Any) -> bool:
    kind = type(model)
    if kind.__name__ not in _STOCK or not kind.__module__.startswith("transformers."):
        return False
    # A model that is spread over devices needs the hooks on its own forward pass.
    return not getattr(model.config, "is_decoder", False) and not getattr(model, "is_spread", False)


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

    def __call__(self, states: Tensor, groups: Groups, rows: Tensor | None) -> Tensor:
        weight, bias = (torch.cat([getattr(each, name) for each in self.projections]) for name in ("weight", "bias"))
        parts = groups.split(functional.linear(states, weight, bias).unflatten(1, (3, self.heads, -1)))
        mixed = groups.join([self._attend(part, real) for part, real in zip(parts, groups.real, strict=True)], rows)
        states = states if rows is None else states[rows]
        states = self.mixer_norm(add_dropped(states, self.mixer(mixed.flatten(1)), self.mixer_dropout))
        update = self.contract(self.activation(self.expand(states)))
        return self.contract_norm(add_dropped(states, update, self.contract_dropout))

    def _attend(self, projected: Tensor, real: Tensor) -> Tensor:
        by_head = projected.permute(2, 0, 3, 1, 4)
        rate = self.weights_dropout.p if is_active(self.weights_dropout) else 0.0
        if not (rate and projected.is_cpu):
            queries, keys, values = by_head
            return functional.scaled_dot_product_attention(queries, keys, values, real[:, None, None], rate).transpose(
                1, 2
            )
        # Torch's fused attention for CPUs has no dropout.
        queries, keys, values = by_head.contiguous().flatten(1, 2)
        hidden = torch.where(real, 0.0, -torch.inf).repeat_interleave(self.heads, 0)[:, None]
        weights = torch.baddbmm(hidden, queries, keys.mT, alpha=queries.shape[-1] ** -0.5).softmax(-1)
        return torch.bmm(dropout(weights, self.weights_dropout), values).unflatten(0, (-1, self.heads)).transpose(1, 2)


def packed_states(encoder: Any, tokens: Tokens, rows: Tensor | None = None) -> Iterator[Tensor]:
    """The embeddings, then each layer's output. The last of these has only `rows`, if they are given."""
    device = tokens.ids.device
    groups = group_by_length(tokens.lengths, _TOLERATED_PADDING[device.type], device)
    states, layers = _embed(encoder.embeddings, tokens), _layers(encoder)
    yield states if layers or rows is None else states[rows]
    for layer in layers:
        arguments = (states, groups, rows if layer is layers[-1] else None)
        states = checkpoint(layer, *arguments, use_reentrant=False) if layer.recomputed else layer(*arguments)
        yield states


def packed_head(model: Any, states: Tensor) -> Tensor:
    """The logits from the last states: of each sequence's first token, for a sequence classifier."""
    if hasattr(model, "cls"):
        return model.cls(states)
    if hasattr(model, "lm_head"):
        return model.lm_head(states)
    if hasattr(model, "vocab_projector"):
        return model.vocab_projector(model.vocab_layer_norm(model.activation(model.vocab_transform(states))))
    if not isinstance(model.classifier, nn.Linear):
        return model.classifier(states[:, None])
    if hasattr(model, "pre_classifier"):
        states = model.pre_classifier(states).relu()
    elif getattr(model.base_model, "pooler", None):
        states = model.base_model.pooler(states[:, None])
    return model.classifier(dropout(states, model.dropout))


def _embed(block: Any, tokens: Tokens) -> Tensor:
    ids, first = tokens.ids, block.position_embeddings.padding_idx
    if first is None:
        positions = torch.from_numpy(spans(np.zeros_like(tokens.lengths), tokens.lengths)).to(ids.device)
    else:  # RoBERTa counts from behind its padding id, and skips that id where a text holds it
        counted = ids != first
        total = counted.cumsum(0)
        starts = torch.from_numpy(np.repeat(tokens.starts, tokens.lengths)).to(ids.device)
        positions = (total - (total - counted.long())[starts]) * counted + first
    table = block.word_embeddings
    # A sparse gradient is added to the step's dense one row by row, with no table-sized temporary.
    states = functional.embedding(
        ids, table.weight, table.padding_idx, sparse=ids.is_cpu and table.weight.grad is not None
    )
    if types := getattr(block, "token_type_embeddings", None):
        states = states + (types.weight[0] if tokens.types is None else types(tokens.types))
    return dropout(block.LayerNorm(states + block.position_embeddings(positions)), block.dropout)


def _layers(encoder: Any) -> list[_Layer]:
    def of(layer: Any) -> _Layer:
        recomputed = layer.gradient_checkpointing and layer.training
        shared = (encoder.config.num_attention_heads, recomputed)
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
