"""Pre-norm Transformer stacks. Torch's own decoder cannot cache keys and values."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.kernels.dropout import add_dropped, dropout
from train_entry.tasks.text_to_pose.spec import PoseModel


def length_mask(lengths: Tensor, width: int) -> Tensor:
    """Returns a mask of (batch, width) that is true within each length and false at the padding."""
    return torch.arange(width, device=lengths.device) < lengths[:, None]


@dataclass
class Memory:
    """The encoder's output, (batch, words, hidden_size), with its padding mask, (batch, words)."""

    states: Tensor
    mask: Tensor


@dataclass
class KVCache:
    """The keys and values of each attention module while decoding, as (batch, heads, positions, head_dim)."""

    steps: int = 0
    self_attention: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    cross_attention: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def reorder(self, rows: Tensor) -> None:
        """Reorders the beams. Those of a sentence share their memory, so cross-attention needs no change."""
        self.self_attention = {module: (key[rows], value[rows]) for module, (key, value) in self.self_attention.items()}


class MultiHeadAttention(nn.Module):
    """Attention with a layer norm before it, from (batch, positions, hidden_size) to the same shape."""

    def __init__(self, hidden_size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(hidden_size)
        self.query, self.output = nn.Linear(hidden_size, hidden_size), nn.Linear(hidden_size, hidden_size)
        self.key_value = nn.Linear(hidden_size, 2 * hidden_size, bias=False)

    def self_attend(self, states: Tensor, mask: Tensor | None, cache: KVCache | None) -> Tensor:
        """Applies self-attention, which is causal unless a padding `mask` is given.

        Padding is on the right, so the causal mask hides it too.
        """
        states = self.norm(states)
        key, value = self._key_and_value(states)
        if cache:
            if earlier := cache.self_attention.get(self):
                key, value = torch.cat([earlier[0], key], 2), torch.cat([earlier[1], value], 2)
            cache.self_attention[self] = key, value
        return self._attend(states, key, value, mask, causal=mask is None and cache is None)

    def cross_attend(self, states: Tensor, memory: Memory, cache: KVCache | None) -> Tensor:
        """Applies attention over the encoder's output."""
        projected = cache.cross_attention if cache else {}
        if self not in projected:
            projected[self] = self._key_and_value(memory.states)
        return self._attend(self.norm(states), *projected[self], memory.mask, causal=False)

    def _key_and_value(self, states: Tensor) -> tuple[Tensor, Tensor]:
        key, value = self.key_value(states).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return key, value

    def _attend(self, states: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool) -> Tensor:
        query = self.query(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
        attn_mask = None if mask is None else mask[:, None, None]
        attention_output = functional.scaled_dot_product_attention(query, key, value, attn_mask, is_causal=causal)
        return self.output(attention_output.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    """Self-attention, cross-attention in a decoder, and an MLP. Checkpoints name the first two `own` and `cross`."""

    def __init__(self, config: PoseModel, cross_attends: bool) -> None:
        super().__init__()
        hidden_size, heads = config.hidden_size, config.heads
        self.own = MultiHeadAttention(hidden_size, heads)
        self.cross = MultiHeadAttention(hidden_size, heads) if cross_attends else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(hidden_size),
            nn.Linear(hidden_size, 4 * hidden_size),
            nn.ReLU(),
            nn.Linear(4 * hidden_size, hidden_size),
        )
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, states: Tensor, mask: Tensor | None, memory: Memory | None, cache: KVCache | None) -> Tensor:
        states = add_dropped(states, self.own.self_attend(states, mask, cache), self.dropout)
        if self.cross and memory:
            states = add_dropped(states, self.cross.cross_attend(states, memory, cache), self.dropout)
        return add_dropped(states, self.feed_forward(states), self.dropout)


class Stack(nn.Module):
    """An encoder or a decoder: sinusoidal positions, the layers, and a last norm."""

    def __init__(self, config: PoseModel, is_decoder: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(config, is_decoder) for _ in range(config.layers))
        self.dropout = nn.Dropout(config.dropout)
        self.norm = nn.LayerNorm(config.hidden_size)

    def forward(
        self, vectors: Tensor, mask: Tensor | None = None, memory: Memory | None = None, cache: KVCache | None = None
    ) -> Tensor:
        """Maps (batch, positions, hidden_size) to the same shape. With a `cache`, the input is the next position."""
        states = dropout(vectors + _sinusoids(cache.steps if cache else 0, vectors), self.dropout)
        for layer in self.layers:
            states = layer(states, mask, memory, cache)
        if cache:
            cache.steps += 1
        return self.norm(states)


def _sinusoids(start: int, like: Tensor) -> Tensor:
    _, count, hidden_size = like.shape
    rates = torch.exp(torch.arange(0, hidden_size, 2, device=like.device) * (-math.log(10_000) / hidden_size))
    angles = torch.arange(start, start + count, device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :hidden_size]
