"""An FSDP unit: the weights that FSDP2 gathers and frees together.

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
from train_entry.distributed.sharding.layout import FlatWeights, ShardedWeight, group_into_flats


class FsdpProxy(nn.Module):
    """The module that FSDP2 manages in place of a block. Its forward pass calls the function that it is given."""

    def __init__(self, shards: Ranks, device: torch.device, flats: Sequence[FlatWeights] = ()) -> None:
        super().__init__()
        self._shards, self._device = shards, device
        self._flats = {f"flat{index}": flat for index, flat in enumerate(flats)}
        self._seen: set[str] = set()

    def forward(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        return map_tensors(function(*arguments, **keywords), _copy_if_view)

    def shard(self, dtype: torch.dtype | None = None) -> None:
        """Hands this rank's parts to FSDP2, without a copy. They are gathered in `dtype`, or else in their own."""
        from torch.distributed.device_mesh import DeviceMesh
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
        from torch.distributed.tensor import DTensor, Shard

        mesh, parts = DeviceMesh.from_group(self._shards.process_group, self._device.type), {}
        for name, flat in self._flats.items():
            empty = torch.empty(flat.size, dtype=flat.local.dtype, device="meta")
            self.register_parameter(name, nn.Parameter(empty, requires_grad=False))
            parts[name] = DTensor.from_local(flat.local, mesh, [Shard(0)], run_check=False)
        policy = MixedPrecisionPolicy(param_dtype=dtype, cast_forward_inputs=False)
        fully_shard(self, mesh=mesh, reshard_after_forward=True, mp_policy=policy)
        if parts:
            self.load_state_dict(parts, assign=True)

    def __setattr__(self, name: str, value: Any) -> None:
        """Updates the model when FSDP2 sets a gathered parameter here, or frees it and sets a `DTensor`."""
        super().__setattr__(name, value)
        if isinstance(value, Tensor) and (flat := self._flats.get(name)):
            is_whole = type(value) is nn.Parameter
            if is_whole and name not in self._seen:  # it gathers into the same storage each time, and only resizes it
                self._seen.add(name)
                for weight, view in zip(flat.weights, flat.wholes_in(value.detach()), strict=True):
                    weight.whole.data = view
            for weight in flat.weights:
                weight.put_in_model(weight.whole if is_whole else weight.placeholder)


class FsdpUnit:
    """A block's matrices, or all the weights that belong to no block."""

    proxy: Any

    def __init__(self, weights: Sequence[ShardedWeight], dtype: torch.dtype | None = None) -> None:
        """The weights are gathered in `dtype`, or else in their own."""
        self.weights = weights
        self.flats = group_into_flats(weights)
        self.has_run = False
        """Whether it has been part of a forward pass since this was last reset."""
        self._dtype = dtype
        self._shards = Ranks()

    def shard(self, shards: Ranks, wait_for_turn: Callable[[], None]) -> None:
        """Has FSDP2 gather the weights from these ranks. `wait_for_turn` is called before each gather."""
        self._shards, self.proxy = shards, FsdpProxy(shards, self.flats[0].local.device, self.flats)
        self.proxy.shard(self._dtype)
        self.proxy.set_custom_all_gather(_AllGather(shards, wait_for_turn))

    def call(self, function: Callable[..., Any], /, *arguments: Any, **keywords: Any) -> Any:
        """Calls `function` with the whole weights in the model. They are gathered again for its backward pass."""
        self.has_run = True
        if torch.is_grad_enabled():
            return self.proxy(function, *arguments, **keywords)
        with self.gathered():  # FSDP2 would remember each call until the next backward pass
            return function(*arguments, **keywords)

    @contextlib.contextmanager
    def gathered(self) -> Iterator[None]:
        """Puts the whole weights in the model until the `with` block ends."""
        self.proxy.unshard()
        try:
            yield
        finally:
            self.proxy.reshard()

    def serve(self) -> None:
        """Takes part in a gather that only other ranks need."""
        own = torch.cat([flat.local.to(self._dtype or flat.local.dtype).view(torch.uint8) for flat in self.flats])
        self._shards.start_all_gather(own.new_empty(len(own) * self._shards.world_size), own).wait()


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


def _copy_if_view(output: Tensor) -> Tensor:
    """Copies a view, since changing it in place would drop the hook that gathers the weights for the backward pass."""
    return output.clone() if output.requires_grad and output._base is not None else output
