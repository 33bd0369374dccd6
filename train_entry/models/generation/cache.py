"""A KV cache of fixed size, in which each token has a slot, and sequences share the slots of a common prefix."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad


class KVCache:
    """The keys and values of `capacity` tokens. The host counts the sequences that hold each slot."""

    def __init__(self, capacity: int) -> None:
        self.capacity = self.free = capacity
        self._holders = np.zeros(capacity, np.int32)
        self._layers: dict[int | str, tuple[Tensor, Tensor]] = {}

    def allocate(self, count: int) -> np.ndarray:
        """Returns so many free slots, which the caller then holds."""
        slots = np.flatnonzero(self._holders == 0)[:count]
        self.free -= count
        return self.share(slots)

    def share(self, slots: np.ndarray) -> np.ndarray:
        """Gives the slots one more holder, and returns them."""
        self._holders[slots] += 1
        return slots

    def release(self, slots: np.ndarray) -> None:
        self._holders[slots] -= 1
        self.free += int(np.count_nonzero(self._holders[slots] == 0))

    def reopen(self, capacity: int) -> None:
        """Frees all slots, and leaves their keys and values in place. It grows to `capacity` if it has fewer."""
        self.capacity = self.free = max(capacity, self.capacity)
        self._holders = np.zeros(self.capacity, np.int32)
        for name, (keys, values) in self._layers.items():
            if missing := self.capacity - keys.shape[1]:
                self._layers[name] = pad(keys, (0, 0, 0, missing)), pad(values, (0, 0, 0, missing))

    def write(self, layer: Any, slots: Tensor, key: Tensor, value: Tensor) -> tuple[Tensor, Tensor]:
        """Stores (tokens, heads, head_dim) at `slots`. Returns all the keys and values, (heads, slots, head_dim)."""
        name = _name_of(layer)
        if name not in self._layers:
            # The CPU's sparse product has no kernel for 16 bits.
            shape, dtype = (key.shape[1], self.capacity, key.shape[2]), torch.float32 if key.is_cpu else value.dtype
            self._layers[name] = key.new_empty(shape, dtype=dtype), value.new_empty(shape, dtype=dtype)
        keys, values = self._layers[name]
        if len(slots):
            keys.index_copy_(1, slots, key.transpose(0, 1).to(keys.dtype))
            values.index_copy_(1, slots, value.transpose(0, 1).to(values.dtype))
        return keys, values


def _name_of(layer: Any) -> int | str:
    """Returns the name of an attention module's tensors.

    Gemma 4's last layers take the keys and values of an earlier one of their type. An encoder-decoder's two kinds of
    attention have one number, and keep the sources and the generated tokens in different slots.
    """
    is_shared = vars(layer).get("is_kv_shared_layer") or vars(layer).get("store_full_length_kv")
    name: int | str = layer.layer_type if is_shared else layer.layer_idx
    return name
