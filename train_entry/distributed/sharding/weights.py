"""Shards a model's weights over several ranks, and gathers them while they are in use."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import Deferred, Recipe, values_of
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.block_calls import BlockCalls
from train_entry.distributed.sharding.layout import FlatWeights, ShardedWeight, assign_units, collect_weights
from train_entry.distributed.sharding.reading import WeightReader
from train_entry.distributed.sharding.schedule import Reductions, Schedule
from train_entry.distributed.sharding.unit import Unit
from train_entry.errors import InputError, PeerLost

T = TypeVar("T")


@dataclass(kw_only=True)
class _GatherRecipe(Recipe):
    """The recipe of a placeholder, whose values are gathered from the pieces of `weight`."""

    weight: ShardedWeight


class ShardedModel:
    """Replaces a model's weights by placeholders, which have their shapes and dtypes and raise an error when used."""

    schedule: Schedule
    calls: BlockCalls

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype | None, exact: bool) -> None:
        """`dtype` is that of autocast, if there is one. The blocks' weights that it would round are gathered in it."""
        self.is_exact = exact
        self._device = device
        self._is_in_use = False
        self._reader: WeightReader | None = None
        self._shards = Ranks()
        self.by_name = collect_weights(model, device)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_refuse_stale_weight, name))
            self.by_name[name].placeholder = self._placeholder(name, self.by_name[name])

        # Buffers are not sharded, so those that are deferred are computed now.
        moved = {buffer: values_of(buffer).to(device) for buffer in model.buffers()}
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, moved[buffer])

        of_blocks, outer = assign_units(model, list(self.by_name.values()))
        self.blocks = [Unit(weights, dtype) for weights in of_blocks.values()]
        self.outer = Unit(outer)
        """The unit of the weights that belong to no block."""
        self.units = [self.outer, *self.blocks]
        self._put_placeholders()
        self._positions = {block: position for position, block in enumerate(of_blocks)}
        for block in of_blocks:
            wrap_forward(block, functools.partial(self.call_in_block, block))

    @property
    def flats(self) -> list[FlatWeights]:
        return [flat for unit in self.units for flat in unit.flats]

    def join(self, shards: Ranks) -> None:
        """Gathers the pieces, which must be allocated already, from these ranks from now on."""
        self._shards = shards
        self.schedule = Schedule(self.blocks, shards)
        self.calls = BlockCalls(self.schedule)
        for unit in self.units:
            unit.join(shards)

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps passes through the model outside a training step. This is a collective."""
        with self.gathering():
            yield
        self._shards.synchronize()

    @contextlib.contextmanager
    def gathering(self, reductions: Reductions | None = None) -> Iterator[None]:
        """Wraps passes through the model, of which each rank may make any number. This is a collective.

        On a GPU, what they compute can be trusted only after `Ranks.synchronize`.
        """
        self.schedule.finish_pass()  # one that an error has interrupted
        self.outer.start_gather()
        self.outer.wait_for_gather()
        self.outer.put_whole_weights()
        self._is_in_use, self.schedule.reductions = True, reductions
        try:
            yield
            self.schedule.serve_others()
        finally:
            self._is_in_use, self.schedule.reductions = False, None
            self.calls.clear()
            self._put_placeholders()
        for unit in self.units:
            unit.stays_gathered = False
            unit.free()

    def call_in_block(self, block: nn.Module, function: Callable[..., T], /, *arguments: Any, **keywords: Any) -> T:
        """Calls a function with a block's whole weights in the model. They are gathered again for its backward pass."""
        if not self._is_in_use or block not in self._positions:
            return function(*arguments, **keywords)
        return self.calls.run(self._positions[block], functools.partial(function, *arguments, **keywords))

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        """Lets any rank read any placeholder, which then gathers its weight. This is a collective."""
        self._reader = WeightReader(self.flats, self._shards)
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, PeerLost):  # the others wait for this rank, and may yet store a checkpoint
                    self._reader.serve_others()
                raise
            self._reader.serve_others()
        finally:
            self._reader = None

    @contextlib.contextmanager
    def gathered_on_cpu(self) -> Iterator[None]:
        """Puts all the weights in this rank's model as ordinary CPU tensors. It must be called inside `readable`."""
        assert self._reader
        for weight in (weight for flat in self.flats for weight in flat.weights):
            values = self._reader.read(weight).to("cpu", copy=True)
            weight.put_in_model(nn.Parameter(values, weight.piece.requires_grad))
        try:
            yield
        finally:
            self._put_placeholders()

    def _put_placeholders(self) -> None:
        for unit in self.units:
            unit.put_placeholders()

    def _placeholder(self, name: str, weight: ShardedWeight) -> Tensor:
        refusal = InputError(
            f"train.shard: the weight {name} is used while it is sharded. A matrix in a ModuleList or Sequential is "
            "whole only in the forward pass of that list's member, and the other weights only in a pass of the model."
        )

        def read() -> Tensor:
            if self._reader is None:
                raise refusal
            return self._reader.read(weight)

        meta = torch.empty(weight.shape, dtype=weight.piece.dtype, device="meta")
        recipe = _GatherRecipe(read, refusal=refusal, weight=weight)
        return nn.Parameter(Deferred(meta, self._device, recipe), weight.piece.requires_grad)


def _refuse_stale_weight(name: str, gradient: Tensor) -> None:
    raise InputError(
        f"train.shard: the weight {name} is used through a reference from before it was sharded, and so would not "
        "train. Look it up in its module at each use."
    )


def sharded_weight(tensor: object) -> ShardedWeight | None:
    """Returns the weight for which a model's tensor is the placeholder, or None for an ordinary tensor."""
    recipe = tensor.recipe if isinstance(tensor, Deferred) else None
    return recipe.weight if isinstance(recipe, _GatherRecipe) else None


def local_piece(tensor: T) -> T | nn.Parameter:
    """Returns this rank's piece of a sharded weight. Any other tensor is returned as it is."""
    weight = sharded_weight(tensor)
    return weight.piece if weight else tensor


def differentiable(parameter: nn.Parameter) -> nn.Parameter:
    """Returns the tensor that stands for a parameter in the graph of a forward pass."""
    weight = sharded_weight(parameter)
    return weight.whole if weight else parameter
