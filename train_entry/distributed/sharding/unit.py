"""A unit: the weights of a sharded model that are gathered and freed together."""

from collections.abc import Sequence

import torch
from torch import Tensor

from train_entry.distributed.ranks import Pending, Ranks
from train_entry.distributed.sharding.layout import ShardedWeight, group_into_flats


class Unit:
    """A block's matrices, or all the weights that belong to no block.

    The autograd graph keeps views of the whole weights. So, as in FSDP, they are always gathered into the same storage,
    which is resized to nothing in between.
    """

    def __init__(self, weights: Sequence[ShardedWeight], autocast_dtype: torch.dtype | None = None) -> None:
        """With `autocast_dtype`, the weights that autocast would round are gathered in it."""
        self.weights = weights
        self.flats = group_into_flats(weights, autocast_dtype)
        self.stays_gathered = False
        """Whether `free` leaves the weights whole."""
        self._shards = Ranks()
        self._buffers: list[Tensor] = []
        self._gathers: list[Pending] = []

    def join(self, shards: Ranks) -> None:
        """Prepares to gather from these ranks. The buffers are new, since the last group may still write to its own."""
        self._shards, self._gathers, self.stays_gathered = shards, [], False
        self._buffers = [flat.local.new_empty(flat.size, dtype=flat.gathered_dtype) for flat in self.flats]
        for flat, buffer in zip(self.flats, self._buffers, strict=True):
            for weight, view in zip(flat.weights, flat.wholes_in(buffer), strict=True):
                weight.whole.data = view
        self.free()

    def start_gather(self) -> None:
        for flat, buffer in zip(self.flats, self._buffers, strict=True):
            if not buffer.untyped_storage().nbytes():
                buffer.untyped_storage().resize_(buffer.nbytes)
            own = flat.local.to(buffer.dtype)
            self._gathers.append(self._shards.start_all_gather(buffer.view(torch.uint8), own.view(torch.uint8)))

    def wait_for_gather(self) -> None:
        """Makes the computation wait for the weights. On a GPU, the host goes on."""
        while self._gathers:
            self._gathers.pop(0).wait_on_stream()

    def free(self) -> None:
        """Frees the whole weights. A GPU reuses the memory in the order of its stream, which waited for the gather."""
        if self.stays_gathered:
            return
        self.put_placeholders()
        for buffer in self._buffers:
            buffer.untyped_storage().resize_(0)

    def put_whole_weights(self) -> None:
        for weight in self.weights:
            weight.put_in_model(weight.whole)

    def put_placeholders(self) -> None:
        for weight in self.weights:
            weight.put_in_model(weight.placeholder)
