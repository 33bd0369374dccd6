"""Self-attention within each sequence of a packed batch."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.distributed.autocasting import autocast_type
from train_entry.models.flash_attention import Borders, flash_attention, has_flash_kernel
from train_entry.models.grouping import PaddedLayout, group_by_length, make_layout
from train_entry.models.kernels.dropout import dropout_rate
from train_entry.models.packed_bert.cpu_attention import (
    SHORT_SEQUENCE,
    AttentionWithDropout,
    HeadLayout,
    attention_for_inference,
)

MAX_PADDING = {"cpu": 160, "cuda": 4096}
"""The padded positions that a group may have. On a GPU, the kernel launches of one more group cost more than these."""


class PackedAttention:
    """Attention over one packed batch. It keeps the batch's layouts, so that all layers share them."""

    def __init__(self, lengths: np.ndarray, device: torch.device) -> None:
        self.lengths = lengths
        self.device = device
        self.query_rows: Tensor | None = None
        self._keys: PackedAttention | None = None
        """With `query_rows`, the attention over all the tokens, whose layouts the keys have."""
        self._by_head: HeadLayout | None = None

    def with_queries_at(self, rows: Tensor) -> "PackedAttention":
        """Returns the attention in which only the tokens at `rows` have queries, in that order. All have keys."""
        attention = PackedAttention(self.lengths, self.device)
        attention.query_rows, attention._keys = rows, self
        return attention

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout) -> Tensor:
        """Returns the attention output, in the shape of `query`. Each input is (tokens, heads, head_dim)."""
        dropout_p = dropout_rate(dropout)
        if self.query_rows is None and has_flash_kernel(query, key, value, dropout_p):
            return flash_attention(query, key, value, self._borders, self._borders, dropout_p)
        keys = self._keys or self
        if dropout_p and query.is_cpu:
            layouts = self._head_layout(query), keys._head_layout(query)
            return AttentionWithDropout.apply(query, key, value, *layouts, dropout_p)
        # In 16 bits, only the fused kernel keeps the scores in 32.
        is_32_bit = query.itemsize >= 4 and not autocast_type(query)
        if query.is_cpu and is_32_bit and not torch.is_grad_enabled() and self.lengths.mean() <= SHORT_SEQUENCE:
            return attention_for_inference(query, key, value, self._head_layout(query), keys._head_layout(query))
        return self._padded(query, key, value, keys._layout, dropout_p)

    def _padded(self, query: Tensor, key: Tensor, value: Tensor, key_layout: PaddedLayout, dropout_p: float) -> Tensor:
        groups = zip(self._layout.pad(query), key_layout.pad(key), key_layout.pad(value), key_layout.masks, strict=True)
        outputs = []
        for q, k, v, mask in groups:
            output = functional.scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask[:, None, None], dropout_p
            )
            outputs.append(output.transpose(1, 2))
        return self._layout.unpad(outputs)

    @functools.cached_property
    def _borders(self) -> Borders:
        return Borders.from_lengths(self.lengths, self.device)

    @functools.cached_property
    def _layout(self) -> PaddedLayout:
        """The layout of the queries, whose groups have the same sequences as those of the keys."""
        if self._keys is None or self.query_rows is None:
            # The written-out passes make fewer calls for a group than autograd does.
            max_padding = MAX_PADDING[self.device.type] // (2 if self.device.type == "cpu" else 1)
            return group_by_length(self.lengths, max_padding, self.device)
        sequence_of_query = np.searchsorted(self.lengths.cumsum(), self.query_rows.cpu().numpy(), side="right")
        counts = np.bincount(sequence_of_query, minlength=len(self.lengths))
        order = np.argsort(sequence_of_query, kind="stable")
        return make_layout(self._keys._layout.groups, counts, self.device, order)

    def _head_layout(self, like: Tensor) -> HeadLayout:
        self._by_head = self._by_head or HeadLayout.from_padded(self._layout, like.shape[1], like.dtype)
        return self._by_head
