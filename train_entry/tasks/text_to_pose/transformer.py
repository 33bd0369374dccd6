"""Pre-norm Transformer stacks. Torch's own decoder cannot cache keys and values."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.models.dropout import add_dropped, dropout


def real_places(lengths: Tensor, width: int) -> Tensor:
    return torch.arange(width, device=lengths.device) < lengths[:, None]


@dataclass
class Memory:
    """The encoded text."""

    states: Tensor
    real: Tensor


@dataclass
class Cache:
    """Each attention's keys and values, while decoding step by step."""

    steps: int = 0
    of_output: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)
    of_memory: dict[nn.Module, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def reorder(self, rows: Tensor) -> None:
        """Among the beams of a sentence, which share their memory."""
        self.of_output = {module: (keys[rows], values[rows]) for module, (keys, values) in self.of_output.items()}


class Attention(nn.Module):
    def __init__(self, size: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.norm = nn.LayerNorm(size)
        self.query, self.output = nn.Linear(size, size), nn.Linear(size, size)
        self.key_value = nn.Linear(size, 2 * size, bias=False)

    def to_itself(self, states: Tensor, real: Tensor | None, cache: Cache | None) -> Tensor:
        """Causal unless `real` is given. Padding lies behind, so a causal mask hides it too."""
        states = self.norm(states)
        keys, values = self._keys_and_values(states)
        if cache:
            if earlier := cache.of_output.get(self):
                keys, values = torch.cat([earlier[0], keys], 2), torch.cat([earlier[1], values], 2)
            cache.of_output[self] = keys, values
        return self._attend(states, keys, values, real, causal=real is None and cache is None)

    def to_memory(self, states: Tensor, memory: Memory, cache: Cache | None) -> Tensor:
        known = cache.of_memory if cache else {}
        if self not in known:
            known[self] = self._keys_and_values(memory.states)
        return self._attend(self.norm(states), *known[self], memory.real, causal=False)

    def _keys_and_values(self, states: Tensor) -> tuple[Tensor, Tensor]:
        keys, values = self.key_value(states).unflatten(2, (2, self.heads, -1)).permute(2, 0, 3, 1, 4)
        return keys, values

    def _attend(self, states: Tensor, keys: Tensor, values: Tensor, real: Tensor | None, causal: bool) -> Tensor:
        queries = self.query(states).unflatten(2, (self.heads, -1)).transpose(1, 2)
        mask = None if real is None else real[:, None, None]
        mixed = functional.scaled_dot_product_attention(queries, keys, values, mask, is_causal=causal)
        return self.output(mixed.transpose(1, 2).flatten(2))


class Layer(nn.Module):
    def __init__(self, size: int, heads: int, dropout: float, reads_memory: bool) -> None:
        super().__init__()
        self.own = Attention(size, heads)
        self.cross = Attention(size, heads) if reads_memory else None
        self.feed_forward = nn.Sequential(
            nn.LayerNorm(size), nn.Linear(size, 4 * size), nn.ReLU(), nn.Linear(4 * size, size)
        )
        self.dropout = nn.Dropout(dropout)

    def forward(self, states: Tensor, real: Tensor | None, memory: Memory | None, cache: Cache | None) -> Tensor:
        states = add_dropped(states, self.own.to_itself(states, real, cache), self.dropout)
        if self.cross and memory:
            states = add_dropped(states, self.cross.to_memory(states, memory, cache), self.dropout)
        return add_dropped(states, self.feed_forward(states), self.dropout)


class Stack(nn.Module):
    def __init__(self, size: int, layers: int, heads: int, dropout: float, is_decoder: bool) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Layer(size, heads, dropout, is_decoder) for _ in range(layers))
        self.dropout = nn.Dropout(dropout)
        self.norm = nn.LayerNorm(size)

    def forward(
        self, vectors: Tensor, real: Tensor | None = None, memory: Memory | None = None, cache: Cache | None = None
    ) -> Tensor:
        """With a `cache`, `vectors` is the one next step."""
        states = dropout(vectors + _sinusoids(cache.steps if cache else 0, vectors), self.dropout)
        for layer in self.layers:
            states = layer(states, real, memory, cache)
        if cache:
            cache.steps += 1
        return self.norm(states)


def _sinusoids(start: int, like: Tensor) -> Tensor:
    _, count, size = like.shape
    rates = torch.exp(torch.arange(0, size, 2, device=like.device) * (-math.log(10_000) / size))
    angles = torch.arange(start, start + count, device=like.device)[:, None] * rates
    return torch.cat([angles.sin(), angles.cos()], 1)[:, :size]
