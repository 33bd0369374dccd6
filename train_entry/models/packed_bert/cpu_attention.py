"""Attention on CPU where torch's fused kernel does not serve: with dropout, and for inference on short sequences.

The backward pass is written out because on short sequences autograd's bookkeeping costs more than the arithmetic.
"""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.models.grouping import PaddedLayout, invert_padding
from train_entry.models.kernels.dropout import dropout_mask

SHORT_SEQUENCE = 64
"""The length up to which batched products are faster than the fused kernel."""
_SAVED_PER_GROUP = 5


@dataclass(frozen=True)
class HeadLayout:
    """A padded layout in which each head of each sequence is one matrix of a batched product.

    A row here is one head of one token, so (tokens, heads, head_dim) is read as (tokens * heads, head_dim).
    """

    shapes: list[tuple[int, int]]
    """Each group's (sequences * heads, longest)."""
    pad_index: Tensor
    """The packed row at each padded position, over all groups."""
    unpad_index: Tensor
    """The padded position of each packed row."""
    additive_masks: list[Tensor]
    """Each group's mask for the scores, (sequences * heads, 1, longest): minus infinity at the padding, else 0."""

    @classmethod
    def from_padded(cls, layout: PaddedLayout, heads: int, dtype: torch.dtype) -> Self:
        token_index, start = layout.pad_index.numpy(), 0
        group_indices, masks = [], []
        for mask in layout.masks:
            tokens = token_index[start : start + mask.numel()].reshape(len(mask), 1, -1)
            start += mask.numel()
            group_indices.append((tokens * heads + np.arange(heads)[:, None]).ravel())
            masks.append(np.repeat(mask.numpy(), heads, 0))
        pad_index = np.concatenate(group_indices)
        return cls(
            [each.shape for each in masks],
            torch.from_numpy(pad_index),
            torch.from_numpy(invert_padding(pad_index, masks)),
            [torch.from_numpy(np.where(each, 0, -np.inf)[:, None]).to(dtype) for each in masks],
        )

    def pad(self, packed: Tensor) -> list[Tensor]:
        """Turns (tokens, heads, head_dim) into (sequences * heads, longest, head_dim) for each group."""
        return self.group_views(packed.reshape(-1, packed.shape[2]).index_select(0, self.pad_index))

    def pad_with_zeros(self, packed: Tensor) -> list[Tensor]:
        """Does the same as `pad`, with zeros at the padding in place of a repeated token."""
        buffer = packed.new_zeros(len(self.pad_index), packed.shape[2])
        return self.group_views(buffer.index_copy_(0, self.unpad_index, packed.reshape(-1, packed.shape[2])))

    def new_buffer(self, like: Tensor) -> Tensor:
        """Returns an uninitialized (padded positions, head_dim), which has room for all groups."""
        return like.new_empty(len(self.pad_index), like.shape[2])

    def group_views(self, buffer: Tensor) -> list[Tensor]:
        """Returns each group's part of a buffer, as a view of (sequences * heads, longest, head_dim)."""
        parts = buffer.split([matrices * longest for matrices, longest in self.shapes])
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]

    def unpad(self, buffer: Tensor, heads: int) -> Tensor:
        """Turns a buffer back into (tokens, heads, head_dim)."""
        return buffer.index_select(0, self.unpad_index).view(-1, heads, buffer.shape[1])


def attention_for_inference(
    query: Tensor, key: Tensor, value: Tensor, query_layout: HeadLayout, key_layout: HeadLayout
) -> Tensor:
    """Returns the attention output, in the shape of `query`, with no gradient. Inputs are (tokens, heads, head_dim)."""
    output = query_layout.new_buffer(query)
    inputs = query_layout.pad(query), key_layout.pad(key), key_layout.pad(value), key_layout.additive_masks
    for q, k, v, mask, group_output in zip(*inputs, query_layout.group_views(output), strict=True):
        if k.shape[1] > SHORT_SEQUENCE:
            group_output.copy_(functional.scaled_dot_product_attention(q[None], k[None], v[None], mask[None])[0])
        else:
            torch.bmm(_probabilities(q, k, mask).mT, v, out=group_output)
    return query_layout.unpad(output, query.shape[1])


def _probabilities(q: Tensor, k: Tensor, additive_mask: Tensor) -> Tensor:
    """Returns (matrices, keys, queries), since a softmax over a last dimension under 16 is not vectorized."""
    return torch.baddbmm(additive_mask.mT, k, q.mT, alpha=q.shape[2] ** -0.5).softmax(1)


class AttentionWithDropout(torch.autograd.Function):
    """Computes the attention output, in the shape of `query`. Each input is (tokens, heads, head_dim)."""

    @staticmethod
    def forward(
        ctx: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        query_layout: HeadLayout,
        key_layout: HeadLayout,
        dropout_p: float,
    ) -> Tensor:
        shapes = zip(query_layout.shapes, key_layout.shapes, strict=True)
        score_counts = [matrices * queries * keys for (matrices, queries), (_, keys) in shapes]
        dropout_masks = dropout_mask((sum(score_counts),), dropout_p, query.dtype).split(score_counts)
        output = query_layout.new_buffer(query)
        groups = zip(
            query_layout.pad(query),
            key_layout.pad(key),
            key_layout.pad(value),
            key_layout.additive_masks,
            dropout_masks,
            query_layout.group_views(output),
            strict=True,
        )
        saved = []
        for q, k, v, additive_mask, keep, group_output in groups:
            probs = _probabilities(q, k, additive_mask)
            dropped_probs = keep.view_as(probs).mul_(probs)
            torch.bmm(dropped_probs.mT, v, out=group_output)
            saved += [q, k, v, probs, dropped_probs]
        ctx.save_for_backward(*saved)
        ctx.layouts = query_layout, key_layout
        return query_layout.unpad(output, query.shape[1])

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad_output,) = grad_outputs
        query_layout, key_layout = ctx.layouts
        saved = ctx.saved_tensors
        heads, scale = grad_output.shape[1], grad_output.shape[2] ** -0.5
        grad_query = query_layout.new_buffer(grad_output)
        grad_key = key_layout.new_buffer(grad_output)
        grad_value = key_layout.new_buffer(grad_output)
        groups = zip(
            query_layout.pad_with_zeros(grad_output),
            query_layout.group_views(grad_query),
            key_layout.group_views(grad_key),
            key_layout.group_views(grad_value),
            strict=True,
        )
        for group, (grad_out, grad_q, grad_k, grad_v) in enumerate(groups):
            q, k, v, probs, dropped_probs = saved[_SAVED_PER_GROUP * group : _SAVED_PER_GROUP * (group + 1)]
            torch.bmm(dropped_probs, grad_out, out=grad_v)
            # Through dropout and softmax at once: with g = grad_dropped_probs * dropped_probs, g - probs * sum(g).
            grad_scores = torch.bmm(v, grad_out.mT).mul_(dropped_probs)
            grad_scores.addcmul_(probs, grad_scores.sum(1, keepdim=True), value=-1)
            grad_q.baddbmm_(grad_scores.mT, k, beta=0, alpha=scale)
            grad_k.baddbmm_(grad_scores, q, beta=0, alpha=scale)
        return (
            query_layout.unpad(grad_query, heads),
            key_layout.unpad(grad_key, heads),
            key_layout.unpad(grad_value, heads),
            None,
            None,
            None,
        )
