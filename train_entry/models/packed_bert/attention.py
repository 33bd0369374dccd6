"""Attention within each sequence, for sequences laid end to end."""

import functools

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.dropout import is_active
from train_entry.models.grouping import Groups, group_by_length, laid_out
from train_entry.models.packed_bert.cpu_attention import ByHead, attend
from train_entry.models.tokens import sent

# Each group costs a few operations, which weigh more on a GPU than a few padded places do.
_TOLERATED_PADDING = {"cpu": 160, "cuda": 4096}


class Attention:
    """Of one batch. The queries are those of all tokens, or of the tokens at `rows`, in that order."""

    def __init__(self, lengths: np.ndarray, device: torch.device, rows: Tensor | None = None) -> None:
        self.lengths = lengths
        self.device = device
        self.rows = rows
        self._by_head: tuple[ByHead, ByHead] | None = None

    def __call__(self, queries: Tensor, keys: Tensor, values: Tensor, dropping: nn.Dropout) -> Tensor:
        """Each tensor is (tokens, heads, width)."""
        rate = dropping.p if is_active(dropping) else 0.0
        if self.rows is None and has_flash_kernel(queries):
            # torch's public `varlen_attn` calls this too, but offers no dropout.
            bounds, longest = self._bounds, int(self.lengths.max())
            arguments = (queries, keys, values, bounds, bounds, longest, longest, rate, False, False)
            mixed: Tensor = torch.ops.aten._flash_attention_forward(*arguments)[0]
            return mixed

        asking, seen = self._groups
        if rate and queries.is_cpu:
            if self._by_head is None:
                own = ByHead.of(seen, queries.shape[1], queries.dtype)
                self._by_head = own if asking is seen else ByHead.of(asking, queries.shape[1], queries.dtype), own
            return attend(queries, keys, values, *self._by_head, rate)

        parts = []
        for *padded, real in zip(asking.split(queries), seen.split(keys), seen.split(values), seen.real, strict=True):
            own_queries, own_keys, own_values = (each.transpose(1, 2) for each in padded)
            mixed = functional.scaled_dot_product_attention(
                own_queries, own_keys, own_values, real[:, None, None], rate
            )
            parts.append(mixed.transpose(1, 2))
        return asking.join(parts)

    @functools.cached_property
    def _bounds(self) -> Tensor:
        return sent(np.append(0, self.lengths.cumsum()).astype(np.int32), self.device)

    @functools.cached_property
    def _groups(self) -> tuple[Groups, Groups]:
        """Of the queries, and of the keys and values."""
        seen = group_by_length(self.lengths, _TOLERATED_PADDING[self.device.type], self.device)
        if self.rows is None:
            return seen, seen
        sequences = np.searchsorted(self.lengths.cumsum(), self.rows.cpu().numpy(), side="right")
        counts = np.bincount(sequences, minlength=len(self.lengths))
        return laid_out(seen.members, counts, self.device, np.argsort(sequences, kind="stable")), seen


def has_flash_kernel(queries: Tensor) -> bool:
    """Within these bounds, every GPU from Ampere on runs it forward and backward."""
    return (
        queries.is_cuda
        and queries.dtype in (torch.float16, torch.bfloat16)
        and queries.shape[2] in range(8, 129, 8)
        and _runs_flash(queries.device)
    )


@functools.cache
def _runs_flash(device: torch.device) -> bool:
    return torch.backends.cuda.is_flash_attention_available() and torch.cuda.get_device_capability(device) >= (8, 0)
