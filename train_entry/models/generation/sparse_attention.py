"""The attention of single queries on a CPU, which reads the KV cache in place.

The scores are a sampled matrix product, and the output is a weighted `embedding_bag`. Only the softmax between them
sees padding. They take half the time of `scaled_dot_product_attention` on keys that already lie side by side.
"""

import warnings
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.models.language.attention import AttentionOptions

_LEAST_COMMON_SCORES = 2048
"""The rows times the length of a common prefix from which dense products gain more than their calls cost."""


class SparseAttention:
    """Lets one query for each row see that row's `slots`. A long prefix that all rows share is read once.

    `capacity` is the cache's, and `bias` is as in `CachedAttention`.
    """

    def __init__(
        self, slots: Sequence[np.ndarray], heads: int, key_heads: int, capacity: int, bias: Tensor | None
    ) -> None:
        lengths = np.array([len(each) for each in slots])
        table = np.full((len(slots), lengths.max()), capacity)
        for row, each in zip(table, slots, strict=True):
            row[: len(each)] = each
        common = int((table == table[0]).all(0)[: lengths.min() - 1].cumprod().sum())
        if len(slots) == 1 or len(slots) * common < _LEAST_COMMON_SCORES:
            common = 0
        self._common = torch.from_numpy(table[0, :common]) if common else None
        # The last column is for a sink.
        self._scores = torch.full((len(slots), heads, table.shape[1] + 1), -torch.inf, dtype=torch.float32)

        # The sparse matrix has a row for each row and head, and a column for each head of keys and slot, ascending.
        order = table[:, common:].argsort(1, kind="stable") + common
        ascending = np.take_along_axis(table, order, 1)[:, None]
        is_real = np.repeat(ascending < capacity, heads, 1)
        columns = ascending + np.arange(heads)[:, None] // (heads // key_heads) * capacity
        places = order[:, None] + np.arange(0, self._scores.numel(), self._scores.shape[2]).reshape(-1, heads, 1)
        self._columns = torch.from_numpy(columns[is_real].astype(np.int32))
        self._places = torch.from_numpy(places[is_real])
        self._offsets = torch.from_numpy(np.append(0, np.repeat(lengths - common, heads).cumsum()).astype(np.int32))
        with warnings.catch_warnings(action="ignore"):  # torch calls its sparse tensors a beta
            self._pattern = torch.sparse_csr_tensor(
                self._offsets,
                self._columns,
                self._scores.new_zeros(len(self._columns)),
                (len(slots) * heads, key_heads * capacity),
                check_invariants=False,
            )
        self._bias = None
        if bias is not None:
            distances = (lengths[:, None] - 1 - np.arange(self._scores.shape[2])).clip(0)
            self._bias = bias[:, torch.from_numpy(-1 - distances)].transpose(0, 1)

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        """Takes (rows, heads, head_dim), and the cache's tensors. Returns the output in the shape of `query`."""
        size, common = query.shape[2], self._common
        scale, factors = options.scaling or size**-0.5, (query.reshape(-1, size), keys.view(-1, size).T)
        torch.sparse.sampled_addmm(self._pattern, *factors, beta=0, alpha=scale, out=self._pattern)
        self._scores.view(-1).scatter_(0, self._places, _capped(self._pattern.values(), options))
        if common is not None:
            self._scores[..., : len(common)] = _capped(_product(query * scale, keys[:, common].mT), options)
        if options.sinks is not None:
            self._scores[..., -1] = options.sinks
        weights = (self._scores if self._bias is None else self._scores + self._bias).softmax(-1)
        output = functional.embedding_bag(
            self._columns,
            values.view(-1, size),
            self._offsets,
            mode="sum",
            per_sample_weights=weights.reshape(-1).index_select(0, self._places),
            include_last_offset=True,
        ).view(query.shape)
        return output if common is None else output.add_(_product(weights[..., : len(common)], values[:, common]))


def _capped(scores: Tensor, options: AttentionOptions) -> Tensor:
    return (scores / options.softcap).tanh_().mul_(options.softcap) if options.softcap else scores


def _product(by_head: Tensor, matrices: Tensor) -> Tensor:
    """Multiplies (rows, heads, n) by the (n, m) of each head of keys. Returns (rows, heads, m)."""
    rows, heads, size = by_head.shape
    grouped = by_head.unflatten(1, (len(matrices), -1)).transpose(0, 1).reshape(len(matrices), -1, size)
    with torch.autocast("cpu", enabled=False):  # scores in 16 bits would be too coarse
        product = grouped @ matrices
    return product.unflatten(1, (rows, -1)).transpose(0, 1).reshape(rows, heads, -1)
