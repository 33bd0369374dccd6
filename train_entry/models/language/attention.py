"""Attention within the sequences of a packed batch, as an implementation for transformers' attention interface."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Protocol

import numpy as np
import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.flash_attention import Borders, flash_attention, has_flash_kernel
from train_entry.models.grouping import PaddedLayout, group_by_length, make_layout, with_fillers
from train_entry.models.kernels import dropout as fast_dropout
from train_entry.models.kernels.causal_attention import BlockLayout, blocked_attention
from train_entry.models.packed_bert.attention import MAX_PADDING

PACKED = "podtrain_packed"
_MOST_PADDED_SCORES = 4096
_HEAD_DIM_STEP = 8
"""The fused kernels of a GPU take the head sizes that are multiples of this."""


@dataclass(frozen=True)
class SharedRows:
    """A packing in which tokens that several sequences begin with have one row for all."""

    row_of_token: Tensor
    token_of_row: Tensor


@dataclass(frozen=True)
class AttentionOptions:
    """What a layer asks of its attention."""

    layer: Any
    is_causal: bool
    dropout: float
    scaling: float | None
    window: int | None
    softcap: float | None
    sinks: Tensor | None


class PackedAttention(Protocol):
    """What a packed model takes as `causal_attention` or `full_attention`: a `SequenceAttention`, or a KV cache's."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor: ...


class SequenceAttention:
    """The attention of packed queries to the packed keys of the same example. All layers share its layouts.

    `bias` gives T5's relative position bias for a length, as (1, heads, length, length). `fillers` counts the rows
    behind the last query that belong to no example. Nothing attends to them, and their outputs mean nothing.
    """

    def __init__(
        self,
        query_lengths: np.ndarray,
        key_lengths: np.ndarray,
        device: torch.device,
        shared: SharedRows | None = None,
        bias: Callable[[int], Tensor] | None = None,
        fillers: int = 0,
    ) -> None:
        self._query_lengths, self._key_lengths = query_lengths, key_lengths
        self._device = device
        self._shared = shared
        self._fillers = fillers
        self._bias = bias and bias(int(key_lengths.max()))

    @property
    def query_layout(self) -> PaddedLayout:
        """The mapping between the packed rows and groups of whole sequences, which are padded on the right."""
        return self._layouts[0]

    def attend(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Returns the output, (rows, heads, head_dim). Keys and values may have fewer heads than the queries."""
        # Under autocast, the rotary embedding leaves queries and keys in 32 bits.
        query, key = query.to(value.dtype), key.to(value.dtype)
        # The operator has no argument for a bias or a cap, and takes single queries for a step of decoding.
        fits_kernel = self._bias is None and options.softcap is None and len(query) > len(self._query_lengths)
        if fits_kernel and has_flash_kernel(query, key, value, options.dropout):
            return self._flash(query, key, value, options)
        is_plain = self._bias is None and options.sinks is None and not (options.softcap or options.dropout)
        is_whole = options.window is None or options.window >= self._key_lengths.max()
        if options.is_causal and is_plain and is_whole and query.is_cpu and self._blocks:
            return blocked_attention(query, key, value, self._blocks, options.scaling or query.shape[2] ** -0.5)
        query_layout, key_layout = self._layouts
        groups = zip(query_layout.pad(query), key_layout.pad(key), key_layout.pad(value), key_layout.masks, strict=True)
        return query_layout.unpad([self._padded(*group, options) for group in groups])

    def _flash(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if shared := self._shared:
            query, key, value = (each.index_select(0, shared.row_of_token) for each in (query, key, value))
        output = flash_attention(
            query,
            key,
            value,
            *self._borders,
            options.dropout,
            is_causal=options.is_causal,
            scale=options.scaling,
            window=options.window,
            sinks=options.sinks,
        )
        return output.index_select(0, shared.token_of_row) if shared else output

    def _padded(self, query: Tensor, key: Tensor, value: Tensor, is_real: Tensor, options: AttentionOptions) -> Tensor:
        """Attends within one group. The inputs and the output are (sequences, longest, heads, head_dim)."""
        if options.sinks is None:
            return self._within_group(query, key, value, is_real, options)
        size = query.shape[3]
        options = replace(options, scaling=options.scaling or size**-0.5)
        return self._within_group(*with_sink_token(query, key, value, options), is_real, options)[:, 1:, :, :size]

    def _within_group(
        self, query: Tensor, key: Tensor, value: Tensor, is_real: Tensor, options: AttentionOptions
    ) -> Tensor:
        query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
        length = key.shape[2]
        is_windowed = options.window is not None and options.window < length
        # The fused kernel on CPU has no dropout, and no gradient for a bias.
        is_fused = options.softcap is None and not (query.is_cpu and (options.dropout or self._bias is not None))
        if is_fused and options.is_causal and not is_windowed and self._bias is None:
            is_grouped = query.is_cpu and key.shape[1] != query.shape[1]
            key, value = (key, value) if is_grouped else _with_all_heads(query, key, value)
            return functional.scaled_dot_product_attention(
                query, key, value, None, options.dropout, True, scale=options.scaling, enable_gqa=is_grouped
            ).transpose(1, 2)

        if options.is_causal:  # the padding lies behind every real token
            allowed = is_real.new_ones(length, length).tril().triu(1 - (options.window or length))
            if options.sinks is not None:
                allowed[:, 0].fill_(True)
        else:
            allowed = is_real[:, None, None]
        bias = query.new_zeros(()) if self._bias is None else self._bias[..., :length, :length].to(query.dtype)
        return masked_attention(query, key, value, bias.where(allowed, -torch.inf), options, is_fused).transpose(1, 2)

    @functools.cached_property
    def _borders(self) -> tuple[Borders, Borders]:
        queries, keys = (Borders.from_lengths(each, self._device) for each in (self._query_lengths, self._key_lengths))
        return queries, keys

    @functools.cached_property
    def _layouts(self) -> tuple[PaddedLayout, PaddedLayout]:
        """The padded layouts of the queries and of the keys, which have the same examples in each group."""
        max_padding = MAX_PADDING[self._device.type]
        if self._device.type == "cpu":  # a padded position costs more in a longer sequence, and a group does not
            max_padding = min(max_padding, _MOST_PADDED_SCORES // int(self._key_lengths.mean()))
        layout = group_by_length(self._query_lengths, max_padding, self._device)
        layout = replace(
            layout, pad_index=self._rows_of(layout.pad_index), unpad_index=self._by_row(layout.unpad_index)
        )
        if self._key_lengths is self._query_lengths:
            return layout, layout
        return layout, make_layout(layout.groups, self._key_lengths, self._device)

    @functools.cached_property
    def _blocks(self) -> BlockLayout | None:
        if (layout := BlockLayout.from_lengths(self._query_lengths)) is None:
            return None
        queries, keys = self._rows_of(layout.query_index), self._rows_of(layout.key_index)
        return replace(layout, query_index=queries, key_index=keys, unpad_index=self._by_row(layout.unpad_index))

    def _rows_of(self, tokens: Tensor) -> Tensor:
        return self._shared.row_of_token[tokens] if self._shared else tokens

    def _by_row(self, by_token: Tensor) -> Tensor:
        """Turns a value for each token into one for each row."""
        return with_fillers(by_token[self._shared.token_of_row] if self._shared else by_token, self._fillers)


@contextlib.contextmanager
def attention_implementation(configs: Sequence[Any], name: str) -> Iterator[None]:
    """Has the layers that read these transformers configs use another attention for a while."""
    before = [config._attn_implementation for config in configs]
    try:
        for config in configs:
            config._attn_implementation = name
        yield
    finally:
        for config, earlier in zip(configs, before, strict=True):
            config._attn_implementation = earlier


def same_attention_when_recomputing(model: nn.Module) -> Callable[[], tuple[Any, Any]]:
    """Returns a `context_fn` for activation checkpointing, since the backward pass comes after packing has ended."""
    configs = {
        id(each.config): each.config for each in model.modules() if isinstance(each, transformers.PreTrainedModel)
    }

    def contexts() -> tuple[Any, Any]:
        packed = [config for config in configs.values() if config._attn_implementation == PACKED]
        return contextlib.nullcontext(), attention_implementation(packed, PACKED)

    return contexts


def masked_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions, is_fused: bool
) -> Tensor:
    """Attends with `mask` added to the scores. The inputs and the output are (sequences, heads, length, head_dim)."""
    key, value = _with_all_heads(query, key, value)
    if is_fused:
        return functional.scaled_dot_product_attention(query, key, value, mask, options.dropout, scale=options.scaling)
    scores = query @ key.mT * (options.scaling or query.shape[3] ** -0.5)
    if options.softcap:
        scores = (scores / options.softcap).tanh() * options.softcap
    weights = (scores + mask).softmax(-1, dtype=torch.float32).to(value.dtype)
    return fast_dropout.dropped(weights, options.dropout) @ value


def with_sink_token(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions
) -> tuple[Tensor, Tensor, Tensor]:
    """Puts a token before each causal sequence, whose value is zero and whose score is each head's sink.

    A further dimension of the heads gives that score, so the fused kernels serve, and no scores are kept.
    """
    assert options.sinks is not None and options.scaling
    size = query.shape[3]
    query, key, value = (functional.pad(each, (0, _HEAD_DIM_STEP, 0, 0, 1, 0)) for each in (query, key, value))
    query[..., size] = (options.sinks / options.scaling).expand(query.shape[:3])
    key[:, 0, :, size].fill_(1)
    return query, key, value


def _with_all_heads(query: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
    repeats = query.shape[1] // key.shape[1]
    return (key, value) if repeats == 1 else (key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1))


@torch.compiler.disable
def packed_attention(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: None,
    *,
    causal_attention: PackedAttention | None = None,
    full_attention: PackedAttention | None = None,
    dropout: float = 0.0,
    scaling: float | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    **others: Any,
) -> tuple[Tensor, None]:
    """Takes (1, heads, rows, head_dim). The two kinds of attention are keywords that the caller gave the model."""
    attention = causal_attention if module.is_causal else full_attention
    assert attention, f"{type(module).__name__} did not pass the packed layout on"
    options = AttentionOptions(module, module.is_causal, dropout, scaling, sliding_window, softcap, sinks=s_aux)
    query, key, value = (each.squeeze(0).transpose(0, 1) for each in (query, key, value))
    return attention.attend(query, key, value, options)[None], None


transformers.AttentionInterface.register(PACKED, packed_attention)
