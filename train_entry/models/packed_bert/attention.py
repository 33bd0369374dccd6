"""Self-attention within each sequence of a packed batch."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.dropout import is_active
from train_entry.models.grouping import PaddedLayout, group_by_length, make_layout
from train_entry.models.packed_bert.cpu_attention import HeadLayout, attention_with_dropout
from train_entry.models.tokens import array_to_device

MAX_PADDING = {"cpu": 160, "cuda": 4096}
"""The padded positions that a group may have. On a GPU, the kernel launches of one more group cost more than these."""


class PackedAttention:
    """Attention over one packed batch. It keeps the batch's layouts, so that all layers share them.

    With `query_rows`, only the tokens at those indices have queries, in that order. All tokens have keys and values.
    """

    def __init__(self, lengths: np.ndarray, device: torch.device, query_rows: Tensor | None = None) -> None:
        self.lengths = lengths
        self.device = device
        self.query_rows = query_rows
        self._head_layouts: tuple[HeadLayout, HeadLayout] | None = None

    def __call__(self, query: Tensor, key: Tensor, value: Tensor, dropout: nn.Dropout) -> Tensor:
        """Returns the attention output, in the shape of `query`. Each input is (tokens, heads, head_dim)."""
        dropout_p = dropout.p if is_active(dropout) else 0.0
        if self.query_rows is None and has_flash_kernel(query):
            return self._flash(query, key, value, dropout_p)
        if dropout_p and query.is_cpu:
            return self._cpu_with_dropout(query, key, value, dropout_p)
        return self._padded(query, key, value, dropout_p)

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        # torch's public `varlen_attn` calls this too, but offers no dropout.
        cu_seqlens, max_seqlen = self._cu_seqlens, int(self.lengths.max())
        is_causal = return_debug_mask = False
        output: Tensor = torch.ops.aten._flash_attention_forward(
            query, key, value, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, is_causal, return_debug_mask
        )[0]
        return output

    def _cpu_with_dropout(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        if self._head_layouts is None:
            heads = query.shape[1]
            query_layout = key_layout = HeadLayout.from_padded(self._key_layout, heads, query.dtype)
            if self.query_rows is not None:
                query_layout = HeadLayout.from_padded(self._query_layout, heads, query.dtype)
            self._head_layouts = query_layout, key_layout
        return attention_with_dropout(query, key, value, *self._head_layouts, dropout_p)

    def _padded(self, query: Tensor, key: Tensor, value: Tensor, dropout_p: float) -> Tensor:
        query_layout, key_layout = self._query_layout, self._key_layout
        groups = zip(query_layout.pad(query), key_layout.pad(key), key_layout.pad(value), key_layout.masks, strict=True)
        outputs = []
        for q, k, v, mask in groups:
            output = functional.scaled_dot_product_attention(
                q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2), mask[:, None, None], dropout_p
            )
            outputs.append(output.transpose(1, 2))
        return query_layout.unpad(outputs)

    @functools.cached_property
    def _cu_seqlens(self) -> Tensor:
        return array_to_device(np.append(0, self.lengths.cumsum()).astype(np.int32), self.device)

    @functools.cached_property
    def _key_layout(self) -> PaddedLayout:
        return group_by_length(self.lengths, MAX_PADDING[self.device.type], self.device)

    @functools.cached_property
    def _query_layout(self) -> PaddedLayout:
        """The layout of the queries, which has the same sequences in each group as that of the keys."""
        if self.query_rows is None:
            return self._key_layout
        sequence_of_query = np.searchsorted(self.lengths.cumsum(), self.query_rows.cpu().numpy(), side="right")
        counts = np.bincount(sequence_of_query, minlength=len(self.lengths))
        return make_layout(self._key_layout.groups, counts, self.device, np.argsort(sequence_of_query, kind="stable"))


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
