"""The weights that FSDP2 gathers and frees together.

`fully_shard` is applied to a separate module with the unit's flat weights, and never to the model's own. That keeps the
model's classes and hooks as they are, and lets it be sharded anew for another group of ranks.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.devices import map_tensors
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.layout import Weight, flatten


class Caller(nn.Module):
    """A module whose forward pass is the function that it is given. FSDP2's hooks then surround that function."""

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return function(*arguments, **keywords)


def apply_fsdp(
    module: Caller, shards: Ranks, device: torch.device, parts: Sequence[Tensor] = (), dtype: torch.dtype | None = None
) -> None:
    """Gives the module a flat parameter for each of this rank's `parts`, which are not copied, and shards it."""
    from torch.distributed.device_mesh import DeviceMesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
    from torch.distributed.tensor import DTensor, Shard

    mesh, sharded = DeviceMesh.from_group(shards.process_group, device.type), {}
    for index, part in enumerate(parts):
        empty = torch.empty(len(part) * shards.world_size, dtype=part.dtype, device="meta")
        module.register_parameter(f"flat{index}", nn.Parameter(empty, requires_grad=False))
        sharded[f"flat{index}"] = DTensor.from_local(part, mesh, [Shard(0)], run_check=False)
    policy = MixedPrecisionPolicy(param_dtype=dtype, cast_forward_inputs=False)
    fully_shard(module, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
    if parts:
        module.load_state_dict(sharded, assign=True)


class Unit:
    """A block's matrices, or all the weights that belong to no block."""

    module: Any
    """The `Caller` that FSDP2 manages."""

    def __init__(self, weights: Sequence[Weight], dtype: torch.dtype | None = None) -> None:
        """The weights are gathered in `dtype`, or else in their own."""
        self.weights = weights
        self.flats = flatten(weights)
        self.has_run = False
        """Whether it has been part of a forward pass since this was last reset."""
        self._dtype = dtype
        self._shards = Ranks()
        self._has_views = False

    def shard(self, shards: Ranks, wait_for_turn: Callable[[], None]) -> None:
        """Hands this rank's parts to FSDP2. `wait_for_turn` is called before each gather."""
        self._shards, self._has_views, self.module = shards, False, Caller()
        parts = [flat.local for flat in self.flats]
        apply_fsdp(self.module, shards, parts[0].device, parts, self._dtype)
        self.module.set_custom_all_gather(_AllGather(shards, wait_for_turn))

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls `function` with the whole weights in the model. They are gathered again for its backward pass."""
        self.has_run = True
        if not torch.is_grad_enabled():  # FSDP2 would note each such call until the next backward pass
            with self.gathered():
                return function(*arguments, **keywords)

        def with_weights(*arguments: Any, **keywords: Any) -> Any:
            with self._in_model():
                return map_tensors(function(*arguments, **keywords), _own_memory)

        return self.module(with_weights, *arguments, **keywords)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Puts the whole weights in the model for the block's duration."""
        self.module.unshard()
        try:
            with self._in_model():
                yield
        finally:
            self.module.reshard()

    def serve(self) -> None:
        """Takes part in a gather that only other ranks need."""
        parts = [flat.local.to(self._dtype or flat.local.dtype).view(torch.uint8) for flat in self.flats]
        own = torch.cat(parts)
        self._shards.start_all_gather(own.new_empty(len(own) * self._shards.world_size), own).wait()

    @contextlib.contextmanager
    def _in_model(self) -> Iterator[None]:
        if not self._has_views:  # FSDP2 gathers into the same storage each time, which it only resizes
            self._has_views = True
            for flat, gathered in zip(self.flats, self.module.parameters(), strict=True):
                for weight, view in zip(flat.weights, flat.wholes_in(gathered.detach()), strict=True):
                    weight.whole.data = view
        before = [getattr(*weight.places[0]) for weight in self.weights]
        for weight in self.weights:
            weight.put_in_model(weight.whole)
        try:
            yield
        finally:
            for weight, tensor in zip(self.weights, before, strict=True):
                weight.put_in_model(tensor)


class _AllGather:
    """FSDP2's all-gather through `Ranks`, so that a lost peer raises `PeerLost` and an abort frees the wait."""

    def __init__(self, shards: Ranks, wait_for_turn: Callable[[], None]) -> None:
        self._shards = shards
        self._wait_for_turn = wait_for_turn

    def allocate(self, size: Sequence[int], *, dtype: torch.dtype, device: torch.device) -> Tensor:
        return torch.empty(size, dtype=dtype, device=device)

    def __call__(self, output_tensor: Tensor, input_tensor: Tensor, **_: Any) -> None:
        self._wait_for_turn()
        self._shards.start_all_gather(output_tensor.view(torch.uint8), input_tensor.view(torch.uint8)).wait()


def _own_memory(output: Tensor) -> Tensor:
    """A view that is later changed in place loses the hook that gathers the weights for the backward pass."""
    return output.clone() if output.requires_grad and output._base is not None else output
