"""Attention with dropout on CPU, which torch's fused kernel lacks.

The backward pass is written out because on short sequences autograd's bookkeeping costs more than the arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.models.dropout import dropout_mask
from train_entry.models.grouping import Groups


@dataclass(frozen=True)
class ByHead:
    """`Groups`, laid out so that each head of each sequence is one matrix in a batched product."""

    shapes: list[tuple[int, int]]
    """For each group, its matrices and their rows."""
    padded: Tensor
    packed: Tensor
    hidden: list[Tensor]
    """For each group, (matrices, 1, rows): minus infinity at the padding."""

    @classmethod
    def of(cls, groups: Groups, heads: int, dtype: torch.dtype) -> "ByHead":
        tokens, start = groups.padded.numpy(), 0
        sources, reals = [], [np.repeat(real.numpy(), heads, 0) for real in groups.real]
        for real in groups.real:
            own = tokens[start : (start := start + real.numel())].reshape(len(real), 1, -1)
            sources.append((own * heads + np.arange(heads)[:, None]).ravel())
        padded, places = np.concatenate(sources), np.flatnonzero(np.concatenate([real.ravel() for real in reals]))
        packed = np.empty_like(places)
        packed[padded[places]] = places
        hidden = [torch.from_numpy(np.where(real, 0, -np.inf)[:, None]).to(dtype) for real in reals]
        return cls([real.shape for real in reals], torch.from_numpy(padded), torch.from_numpy(packed), hidden)

    def pad(self, values: Tensor) -> list[Tensor]:
        return self.parts(values.reshape(-1, values.shape[2]).index_select(0, self.padded))

    def pad_with_zeros(self, values: Tensor) -> list[Tensor]:
        flat = values.new_zeros(len(self.padded), values.shape[2])
        return self.parts(flat.index_copy_(0, self.packed, values.reshape(-1, values.shape[2])))

    def parts(self, flat: Tensor) -> list[Tensor]:
        parts = flat.split([matrices * rows for matrices, rows in self.shapes])
        return [part.view(*shape, -1) for part, shape in zip(parts, self.shapes, strict=True)]


def attend(queries: Tensor, keys: Tensor, values: Tensor, asking: ByHead, seen: ByHead, rate: float) -> Tensor:
    """Each tensor is (tokens, heads, width). `asking` lays out the queries, and `seen` the keys and values."""
    mixed: Tensor = _Attend.apply(queries, keys, values, asking, seen, rate)
    return mixed


class _Attend(torch.autograd.Function):
    @staticmethod
    def forward(
        context: Any, queries: Tensor, keys: Tensor, values: Tensor, asking: ByHead, seen: ByHead, rate: float
    ) -> Tensor:
        scale, saved = queries.shape[2] ** -0.5, []
        sizes = [count * rows * columns for (count, rows), (_, columns) in zip(asking.shapes, seen.shapes, strict=True)]
        masks = dropout_mask(sum(sizes), rate, queries.dtype).split(sizes)
        mixed = queries.new_empty(len(asking.padded), queries.shape[2])
        groups = asking.pad(queries), seen.pad(keys), seen.pad(values), seen.hidden, masks, asking.parts(mixed)
        for own_queries, own_keys, own_values, hidden, mask, own_mixed in zip(*groups, strict=True):
            weights = torch.baddbmm(hidden, own_queries, own_keys.mT, alpha=scale).softmax(-1)
            kept = mask.view_as(weights).mul_(weights)
            torch.bmm(kept, own_values, out=own_mixed)
            saved += [own_queries, own_keys, own_values, weights, kept]
        context.save_for_backward(*saved)
        context.layouts = asking, seen
        return mixed.index_select(0, asking.packed).view_as(queries)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (gradient,), (asking, seen), saved = gradients, context.layouts, context.saved_tensors
        layouts, scale = (asking, seen, seen), gradient.shape[2] ** -0.5
        flats = [gradient.new_empty(len(layout.padded), gradient.shape[2]) for layout in layouts]
        parts = (layout.parts(flat) for layout, flat in zip(layouts, flats, strict=True))
        for number, (for_mixed, for_queries, for_keys, for_values) in enumerate(
            zip(asking.pad_with_zeros(gradient), *parts, strict=True)
        ):
            queries, keys, values, weights, kept = saved[5 * number : 5 * number + 5]
            torch.bmm(kept.mT, for_mixed, out=for_values)
            for_scores = torch.bmm(for_mixed, values.mT).mul_(kept)
            for_scores.addcmul_(weights, for_scores.sum(-1, keepdim=True), value=-1)
            for_queries.baddbmm_(for_scores, keys, beta=0, alpha=scale)
            for_keys.baddbmm_(for_scores.mT, queries, beta=0, alpha=scale)
        packed = (flat.index_select(0, layout.packed) for layout, flat in zip(layouts, flats, strict=True))
        return *(each.view(-1, *gradient.shape[1:]) for each in packed), None, None, None
