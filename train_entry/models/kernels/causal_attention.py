"""Causal attention on CPU, for one block of queries at a time over all the sequences that reach so far.

torch's fused kernel multiplies a query with the later keys too, up to 512 of them, and only then masks those scores.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor

from train_entry.models.grouping import invert_padding
from train_entry.models.kernels.onednn import multiplying, onednn_types, uses_onednn

_BLOCK = 32
"""The queries of a sequence in one product. Sequences of four blocks or more take twice as many."""
_LONGEST = 2048
"""In a longer sequence, a block's scores are too many for the processor's cache."""
_LONGEST_KEPT = 512
"""Up to this length, probabilities of 16 bits are kept for the backward pass, which else computes them again."""
_MOST_PADDED_KEYS = 4
"""The keys with their padding may be so many times the real ones."""
_Part = tuple[slice, tuple[slice, slice]]
"""Where a block has its queries, and the keys that they see."""


@dataclass(frozen=True)
class BlockLayout:
    """The places of packed sequences among the blocks. They are sorted, so a block's sequences are the first ones."""

    size: int
    counts: list[int]
    """The number of sequences in each block."""
    query_index: Tensor
    """The packed row of each query, block after block, (sum of counts * size,). Padding repeats a row."""
    key_index: Tensor
    """The packed row of each key, (sequences * blocks * size,)."""
    unpad_index: Tensor
    """The place of each packed row among the queries."""

    @classmethod
    def from_lengths(cls, lengths: np.ndarray) -> Self | None:
        """Returns the layout, or None if the fused kernel serves such sequences better."""
        mean, longest = lengths.mean(), lengths.max()
        if mean < _BLOCK or longest > min(_LONGEST, _MOST_PADDED_KEYS * mean):
            return None
        size = _BLOCK if mean < 4 * _BLOCK else 2 * _BLOCK
        order = np.argsort(-lengths, kind="stable")
        starts, lengths = (lengths.cumsum() - lengths)[order, None], lengths[order, None]
        positions = np.arange(-(-longest // size) * size)
        keys, is_real = starts + np.minimum(positions, lengths - 1), positions < lengths
        firsts = positions[::size]
        counts = (lengths > firsts).sum(0).tolist()
        blocks = [np.s_[:count, first : first + size] for count, first in zip(counts, firsts, strict=True)]
        queries = np.concatenate([keys[block].ravel() for block in blocks])
        unpad = invert_padding(queries, [is_real[block] for block in blocks])
        return cls(size, counts, *map(torch.from_numpy, (queries, keys.ravel(), unpad)))


def blocked_attention(query: Tensor, key: Tensor, value: Tensor, layout: BlockLayout, scale: float) -> Tensor:
    """Returns the output, (rows, heads, head_dim). Keys and values may have fewer heads than the queries."""
    heads, key_heads = query.shape[1], key.shape[1]
    # The queries that share a key head are the rows of one matrix.
    by_key_head = query.index_select(0, layout.query_index).view(sum(layout.counts), layout.size, key_heads, -1)
    queries = _by_head(by_key_head).view(-1, layout.size * heads // key_heads, query.shape[2])
    keys, values = (
        _by_head(each.index_select(0, layout.key_index).unflatten(0, (layout.counts[0], -1))) for each in (key, value)
    )
    with torch.autocast("cpu", enabled=False):
        output: Tensor = _BlockedAttention.apply(queries, keys, values, [n * key_heads for n in layout.counts], scale)
    by_token = output.view(len(by_key_head), key_heads, layout.size, -1).transpose(1, 2)
    return by_token.reshape(-1, heads, value.shape[2]).index_select(0, layout.unpad_index)


def _by_head(values: Tensor) -> Tensor:
    """Turns (sequences, positions, heads, width) into (sequences * heads, positions, width)."""
    return values.transpose(1, 2).contiguous().flatten(0, 1)


class _BlockedAttention(torch.autograd.Function):
    """Takes keys and values of (matrices, positions, head_dim), and the queries of block after block.

    Block j has `counts[j]` matrices of queries.
    """

    @staticmethod
    @torch.amp.custom_fwd(device_type="cpu")
    def forward(ctx: Any, queries: Tensor, keys: Tensor, values: Tensor, counts: list[int], scale: float) -> Tensor:
        dtype, parts, kept = _product_type(values), _parts(counts, keys.shape[1]), []
        output, operands = queries.new_empty(*queries.shape[:2], values.shape[2], dtype=dtype), values.to(dtype)
        keeps = dtype.itemsize == 2 and keys.shape[1] <= _LONGEST_KEPT and any(ctx.needs_input_grad)
        with multiplying(_suits_onednn(queries)):
            for (own, seen), probs in zip(parts, _probabilities(queries, keys, parts, scale), strict=True):
                torch.bmm(probs, operands[seen], out=output[own])
                kept += [probs] if keeps else []
        ctx.save_for_backward(queries, keys, values, *kept)
        ctx.parts, ctx.scale = parts, scale
        return output.to(values.dtype)

    @staticmethod
    @torch.amp.custom_bwd(device_type="cpu")
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        queries, keys, values, *kept = ctx.saved_tensors
        blocks, dtype = kept or _probabilities(queries, keys, ctx.parts, ctx.scale), _product_type(values)
        grad, queries, keys, values = (each.to(dtype) for each in (*grad_outputs, queries, keys, values))
        grad_queries = torch.empty_like(queries)
        grad_keys, grad_values = (torch.zeros_like(each, dtype=_wide(dtype)) for each in (keys, values))
        with multiplying(_suits_onednn(queries)):
            for (own, seen), probs in zip(ctx.parts, blocks, strict=True):
                grad_values[seen].add_(probs.mT @ grad[own])
                grad_scores = torch._softmax_backward_data(grad[own] @ values[seen].mT, probs, -1, dtype)
                torch.bmm(grad_scores, keys[seen], out=grad_queries[own])
                grad_keys[seen].add_(grad_scores.mT @ queries[own], alpha=ctx.scale)
        return grad_queries.mul_(ctx.scale), grad_keys, grad_values, None, None


def _parts(counts: list[int], positions: int) -> list[_Part]:
    size, ends = positions // len(counts), itertools.accumulate(counts)
    return [
        (slice(end - count, end), (slice(count), slice(number * size)))
        for number, (count, end) in enumerate(zip(counts, ends, strict=True), start=1)
    ]


def _probabilities(queries: Tensor, keys: Tensor, parts: list[_Part], scale: float) -> Iterator[Tensor]:
    """Yields each block's probabilities, as (matrices, queries, keys so far).

    Scores have 32 bits, as in the fused kernel. In 16, a large one would be wrong by several percent of its weight.
    """
    size, dtype, wide = keys.shape[1] // len(parts), _product_type(keys), _wide(keys.dtype)
    queries, keys = queries.to(wide), keys.to(wide) * scale
    later = queries.new_full((size, size), -torch.inf).triu(1).repeat_interleave(queries.shape[1] // size, 0)
    for own, seen in parts:
        scores = queries[own] @ keys[seen].mT
        scores[..., -size:].add_(later)
        yield torch.softmax(scores, -1, out=scores).to(dtype)


def _suits_onednn(queries: Tensor) -> bool:
    return uses_onednn(queries, torch.float32, _BLOCK)


def _product_type(values: Tensor) -> torch.dtype:
    """Returns the values' type, unless it has 16 bits and the CPU would only emulate its products."""
    return values.dtype if values.dtype in onednn_types() else _wide(values.dtype)


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.promote_types(dtype, torch.float32)
