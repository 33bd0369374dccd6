"""Self-attention within each sequence of a packed batch."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.dropout import dropout_rate
from train_entry.models.grouping import PaddedLayout, group_by_length, make_layout
from train_entry.models.packed_bert.cpu_attention import AttentionWithDropout, HeadLayout
from train_entry.models.text.tokens import array_to_device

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
        if self.query_rows is None and has_flash_kernel(query):
            return self._flash(query, key, value, dropout_p)
        keys = self._keys or self
        if dropout_p and query.is_cpu:
            layouts = self._head_layout(query), keys._head_layout(query)
            return AttentionWithDropout.apply(query, key, value, *layouts, dropout_p)
        return self._padded(query, key, value, keys._layout, dropout_p)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        # torch's public `varlen_attn` calls this too, but offers no dropout.
        cu_seqlens, max_seqlen = self._cu_seqlens, int(self.lengths.max())
        is_causal = return_debug_mask = False
        return torch.ops.aten._flash_attention_forward(
            query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, is_causal, return_debug_mask
        )[0]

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
    def _cu_seqlens(self) -> Tensor:
        return array_to_device(np.append(0, self.lengths.cumsum()).astype(np.int32), self.device)

    @functools.cached_property
    def _layout(self) -> PaddedLayout:
        """The layout of the queries, whose groups have the same sequences as those of the keys."""
        if self._keys is None or self.query_rows is None:
            return group_by_length(self.lengths, MAX_PADDING[self.device.type], self.device)
        sequence_of_query = np.searchsorted(self.lengths.cumsum(), self.query_rows.cpu().numpy(), side="right")
        counts = np.bincount(sequence_of_query, minlength=len(self.lengths))
        order = np.argsort(sequence_of_query, kind="stable")
        return make_layout(self._keys._layout.groups, counts, self.device, order)

    def _head_layout(self, like: Tensor) -> HeadLayout:
        self._by_head = self._by_head or HeadLayout.from_padded(self._layout, like.shape[1], like.dtype)
        return self._by_head


def has_flash_kernel(query: Tensor) -> bool:
    """Tells whether FlashAttention takes this query. The limits are those that every GPU from Ampere on supports."""
    return (
        query.is_cuda
        and query.dtype in (torch.float16, torch.bfloat16)
        and query.shape[2] in range(8, 129, 8)
        and _supports_flash(query.device)
    )


@functools.cache
def _supports_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)
