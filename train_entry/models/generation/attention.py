"""The attention of a forward pass's new tokens to the tokens in a KV cache."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from train_entry.data.loads import group_starts
from train_entry.data.plan import evaluation_batches
from train_entry.models.generation.cache import KVCache
from train_entry.models.generation.sparse_attention import SparseAttention
from train_entry.models.grouping import group_by_length, make_layout
from train_entry.models.language.attention import AttentionOptions, masked_attention, with_sink_token
from train_entry.models.packed_bert.attention import MAX_PADDING
from train_entry.models.text.tokens import array_to_device

_MOST_PADDED_SLOTS = 16_384
"""The padding that single queries' scores may have on a CPU. More would cost more than another group's calls."""
_FEW_QUERIES = 64
"""Up to so many queries in a span, to repeat its mask for each head is cheaper than to repeat its keys."""


@dataclass(frozen=True)
class Span:
    """One sequence's part in a forward pass."""

    slots: np.ndarray
    """The slots that its last query sees, by position. Each earlier query sees one fewer."""
    queries: int


class CachedAttention:
    """Stores each layer's new keys and values at `new_slots`, and attends within each span. All layers share it.

    The spans of a single query come first, and are fastest with the longest in front. `bias` is T5's, (heads, length),
    for a single query at the last position.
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
        self._parts: dict[tuple[int | None, int, int], list[_Part]] = {}

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Returns the output, (tokens, heads, head_dim). Keys and values may have fewer heads than the queries."""
        keys, values = self._cache.write(options.layer, self._new_slots, key, value)
        kind = options.window, query.shape[1], len(keys)
        if kind not in self._parts:
            self._parts[kind] = self._divide(*kind)
        parts, query = self._parts[kind], query.to(keys.dtype)
        outputs = [part.attend(query[rows], keys, values, options).to(value.dtype) for rows, part in parts]
        return outputs[0] if len(outputs) == 1 else torch.cat(outputs)

    def _divide(self, window: int | None, heads: int, key_heads: int) -> list["_Part"]:
        """Returns the attention of the single queries, on a CPU by groups of like length, and that of the others."""
        spans = [
            Span(each.slots[1 - window - each.queries :], each.queries) if window else each for each in self._spans
        ]
        count, capacity = self._singles, self._cache.capacity
        singles, others = spans[:count], spans[count:]
        parts: list[_Part] = []
        if singles and self._device.type == "cpu":
            slots = [span.slots for span in singles]
            longest_to_come = np.maximum.accumulate([len(each) for each in reversed(slots)])[::-1]
            for start, end in itertools.pairwise([*group_starts(longest_to_come, _MOST_PADDED_SLOTS), count]):
                attention = SparseAttention(slots[start:end], heads, key_heads, capacity, self._bias)
                parts.append((slice(start, end), attention))
        elif singles:
            parts.append((slice(count), _GatheredAttention(singles, window, capacity, self._device, self._bias)))
        if others:
            parts.append((slice(count, None), _GatheredAttention(others, window, capacity, self._device)))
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


_Part = tuple[slice, SparseAttention | _GatheredAttention]
"""Some of a pass's queries, and their attention."""


def _within_group(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attends within one group. The inputs and the output are (spans, longest, heads, head_dim)."""
    spans, queries, heads, size = query.shape
    if options.sinks is not None:
        options = replace(options, scaling=options.scaling or size**-0.5)
        query, key, value = with_sink_token(query, key, value, options)
        query, mask = query[:, 1:], torch.nn.functional.pad(mask, (1, 0))
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    if queries <= _FEW_QUERIES:  # the heads that share their keys stand in for further positions
        query = query.reshape(spans, key.shape[1], -1, query.shape[3])
        mask = mask if queries == 1 else mask.repeat(1, 1, heads // key.shape[1], 1)
    output = masked_attention(query, key, value, mask, options, is_fused=options.softcap is None)
    return output.reshape(spans, heads, queries, -1).transpose(1, 2)[..., :size]
