"""The attention of a forward pass's new tokens to the tokens in a KV cache."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from train_entry.data.plan import evaluation_batches
from train_entry.models.generation.cache import KVCache
from train_entry.models.generation.sparse_attention import SparseAttention
from train_entry.models.grouping import group_by_length, make_layout
from train_entry.models.language.attention import AttentionOptions, masked_attention, with_sink_token
from train_entry.models.packed_bert.attention import MAX_PADDING
from train_entry.models.text.tokens import array_to_device


@dataclass(frozen=True)
class Span:
    """One sequence's part in a forward pass."""

    slots: np.ndarray
    """The slots that its last query sees, by position. Each earlier query sees one fewer."""
    queries: int


class CachedAttention:
    """Stores each layer's new keys and values at `new_slots`, and attends within each span. All layers share it.

    The spans of a single query come first. `bias` is T5's, (heads, length), for a single query at the last position.
    """

    def __init__(
        self,
        cache: KVCache,
        new_slots: np.ndarray,
        spans: Sequence[Span],
        device: torch.device,
        bias: Tensor | None = None,
    ) -> None:
        self._cache, self._spans, self._device, self._bias = cache, spans, device, bias
        self._new_slots = array_to_device(new_slots, device)
        self._singles = sum(span.queries == 1 for span in spans)
        self._parts: dict[tuple[int | None, int, int], list[SparseAttention | _GatheredAttention]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Returns the output, (tokens, heads, head_dim). Keys and values may have fewer heads than the queries."""
        keys, values = self._cache.write(options.layer, self._new_slots, key, value)
        kind = options.window, query.shape[1], len(keys)
        if kind not in self._parts:
            self._parts[kind] = self._divide(*kind)
        parts, query = self._parts[kind], query.to(keys.dtype)
        if len(parts) == 1:
            return parts[0].attend(query, keys, values, options).to(value.dtype)
        queries = query[: self._singles], query[self._singles :]
        outputs = [part.attend(own, keys, values, options) for part, own in zip(parts, queries, strict=True)]
        return torch.cat([output.to(value.dtype) for output in outputs])

    def _divide(self, window: int | None, heads: int, key_heads: int) -> list["SparseAttention | _GatheredAttention"]:
        """Returns the attention of the single queries, and that of the others."""
        spans = [
            Span(each.slots[1 - window - each.queries :], each.queries) if window else each for each in self._spans
        ]
        singles, others, capacity = spans[: self._singles], spans[self._singles :], self._cache.capacity
        parts: list[SparseAttention | _GatheredAttention] = []
        if singles and self._device.type == "cpu":
            parts.append(SparseAttention([span.slots for span in singles], heads, key_heads, capacity, self._bias))
        elif singles:
            parts.append(_GatheredAttention(singles, window, capacity, self._device, self._bias))
        if others:
            parts.append(_GatheredAttention(others, window, capacity, self._device))
        return parts


class _GatheredAttention:
    """Copies the keys and values of a group of spans side by side, for `scaled_dot_product_attention`.

    A group has at most `most_keys`, so its copy is no larger than one layer's cache, however much the spans share.
    """

    def __init__(
        self,
        spans: Sequence[Span],
        window: int | None,
        most_keys: int,
        device: torch.device,
        bias: Tensor | None = None,
    ) -> None:
        queries, lengths = np.array([(span.queries, len(span.slots)) for span in spans]).T
        alike = group_by_length(queries, MAX_PADDING[device.type], device).groups
        groups = [
            each[part] for each in alike for part in evaluation_batches(len(each), lengths[each], None, most_keys)
        ]
        self._layout = make_layout(groups, queries, device)
        self._slots, self._masks = [], []
        for group in groups:
            columns = np.arange(lengths[group].max())
            # The padding repeats a slot of the span's own, since a free slot may hold a NaN.
            slots = np.concatenate([spans[index].slots.take(columns, mode="clip") for index in group])
            positions = (lengths - queries)[group, None] + np.arange(queries[group].max())
            distances = array_to_device(positions, device)[..., None] - torch.arange(len(columns), device=device)
            allowed = (distances >= 0) & (distances < (window or len(columns)))
            mask = torch.zeros((), device=device) if bias is None else bias[:, -1 - distances.clamp(0)].transpose(0, 1)
            self._slots.append(array_to_device(slots, device))
            self._masks.append(mask.where(allowed[:, None], -torch.inf))

    def attend(self, query: Tensor, keys: Tensor, values: Tensor, options: AttentionOptions) -> Tensor:
        outputs = []
        for own, slots, mask in zip(self._layout.pad(query), self._slots, self._masks, strict=True):
            key, value = (each.index_select(1, slots).unflatten(1, (len(own), -1)) for each in (keys, values))
            outputs.append(_within_group(own, key.movedim(0, 2), value.movedim(0, 2), mask.to(own.dtype), options))
        return self._layout.unpad(outputs)


def _within_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attends within one group. The inputs and the output are (spans, longest, heads, head_dim)."""
    spans, queries, heads, size = query.shape
    if options.sinks is not None:
        options = replace(options, scaling=options.scaling or size**-0.5)
        query, key, value = with_sink_token(query, key, value, options)
        query, mask = query[:, 1:], torch.nn.functional.pad(mask, (1, 0))
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if queries == 1:  # the heads that share their keys stand in for positions, so that no key is repeated
        query = query.reshape(spans, key.shape[1], -1, query.shape[3])
    output = masked_attention(query, key, value, mask, options, is_fused=options.softcap is None)
    return output.reshape(spans, heads, queries, -1).transpose(1, 2)[..., :size]
