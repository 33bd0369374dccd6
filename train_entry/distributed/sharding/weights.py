"""Shards a model's weights over several ranks, and gathers them while they are in use."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import Deferred, Recipe, values_of
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.layout import (
    FlatWeights,
    ShardedWeight,
    are_rounded_by_autocast,
    assign_fsdp_units,
    collect_weights,
)
from train_entry.distributed.sharding.unit import FsdpProxy, FsdpUnit
from train_entry.errors import InputError, PeerLost

T = TypeVar("T")

_NO_UNIT = 2**62


class Lockstep:
    """Orders the all-gathers among the ranks that hold one copy of the model, so that they do not deadlock.

    FSDP2 expects all ranks to gather the same units in the same order. But one rank may have no batch, another may need
    more passes for its own, and generations end at different tokens. So before each gather the ranks agree on which
    unit comes next, and those that do not need it send their part all the same.
    """

    def __init__(self, shards: Ranks, serve: Callable[[int], object]) -> None:
        """`serve` takes part in the gather of the unit with that number, and drops the result."""
        self._shards = shards
        self._serve = serve

    def wait_for_turn(self, unit: int) -> None:
        """Takes part in the other ranks' gathers until it is this unit's turn. The lowest unit goes first."""
        while (chosen := self._shards.minimum(unit)) != unit:
            self._serve(chosen)

    def serve_others(self) -> None:
        """Takes part in the other ranks' gathers until each of them has called this too."""
        self.wait_for_turn(_NO_UNIT)


@dataclass(kw_only=True)
class _GatherRecipe(Recipe):
    """The recipe of a placeholder, whose values are gathered from the pieces of `weight`."""

    weight: ShardedWeight


class ShardedModel:
    """Replaces a model's weights by placeholders, which have their shapes and dtypes and raise an error when used."""

    lockstep: Lockstep
    _root: FsdpProxy

    def __init__(self, model: nn.Module, device: torch.device, dtype: torch.dtype | None, exact: bool) -> None:
        """`dtype` is that of autocast, if there is one. Blocks of plain matrix products are gathered in it."""
        self.is_exact = exact
        self._device = device
        self._reader: _WeightReader | None = None
        self._shards = Ranks()
        self.by_name = collect_weights(model, device)
        for name, parameter in model.named_parameters():
            if parameter.requires_grad:
                parameter.register_hook(functools.partial(_refuse_stale_weight, name))
            self.by_name[name].placeholder = self._placeholder(name, self.by_name[name])
        self._put_placeholders()

        # Buffers are not sharded, so those that are deferred are computed now.
        moved = {buffer: values_of(buffer).to(device) for buffer in model.buffers()}
        for module in model.modules():
            for name, buffer in list(module.named_buffers(recurse=False, remove_duplicate=False)):
                setattr(module, name, moved[buffer])

        of_blocks, outer = assign_fsdp_units(model, list(self.by_name.values()))
        self.blocks = [
            FsdpUnit(weights, dtype if are_rounded_by_autocast(weights) else None) for weights in of_blocks.values()
        ]
        self.outer = [FsdpUnit(outer)] if outer else []
        """The unit of the weights that belong to no block, if there are any."""
        self.units = [*self.outer, *self.blocks]
        self._unit_of = dict(zip(of_blocks, self.blocks, strict=True))
        for block, unit in self._unit_of.items():
            wrap_forward(block, unit.call)

    @property
    def flats(self) -> list[FlatWeights]:
        return [flat for unit in self.units for flat in unit.flats]

    def join(self, shards: Ranks) -> None:
        """Has FSDP2 gather the pieces, which must be allocated already, from these ranks."""
        self._shards = shards
        self.lockstep = Lockstep(shards, lambda number: self.units[number].serve())
        for number, unit in enumerate(self.units):
            unit.shard(shards, functools.partial(self.lockstep.wait_for_turn, number))
        # Under one root the blocks share their streams, and each prefetches the next. The outer unit stays apart, since
        # FSDP2 would free it at the end of any backward pass, even one inside the loss.
        self._root = FsdpProxy(shards, self._device)
        self._root.blocks = nn.ModuleList(unit.proxy for unit in self.blocks)
        self._root.shard()

    @contextlib.contextmanager
    def in_use(self) -> Iterator[None]:
        """Wraps passes through the model, of which each rank may make any number. This is a collective."""
        try:
            with self.outer[0].gathered() if self.outer else contextlib.nullcontext():
                yield
                self.lockstep.serve_others()
        except BaseException:
            self._put_placeholders()  # a pass that fails leaves its block gathered
            raise

    def run_pass(self, forward_backward: Callable[[], None]) -> None:
        """Runs one micro-batch, inside `in_use`."""
        self._root(forward_backward)

    def call_in_block(self, block: nn.Module, function: Callable[..., T], *arguments: Any) -> T:
        """Calls a function that uses a block's weights in place of the block's own forward pass."""
        unit = self._unit_of.get(block)
        return unit.call(function, *arguments) if unit else function(*arguments)

    @contextlib.contextmanager
    def readable(self) -> Iterator[None]:
        """Lets any rank read any placeholder, which then gathers its weight. This is a collective."""
        self._reader = _WeightReader(self.flats, self._shards)
        try:
            try:
                yield
            except Exception as error:
                if not isinstance(error, PeerLost):  # the others wait for this rank, and may yet store a checkpoint
                    self._reader.lockstep.serve_others()
                raise
            self._reader.lockstep.serve_others()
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
        for weight in self.by_name.values():
            weight.put_in_model(weight.placeholder)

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


class _WeightReader:
    """Gathers weights for an export in their own dtype, as FSDP2 does not under autocast. It keeps one flat's."""

    def __init__(self, flats: Sequence[FlatWeights], shards: Ranks) -> None:
        self.lockstep = Lockstep(shards, self._gather)
        self._flats = flats
        self._shards = shards
        self._numbers = {weight: number for number, flat in enumerate(flats) for weight in flat.weights}
        self._gathered: dict[ShardedWeight, Tensor] = {}

    def read(self, weight: ShardedWeight) -> Tensor:
        if weight not in self._gathered:
            number, self._gathered = self._numbers[weight], {}
            self.lockstep.wait_for_turn(number)
            flat = self._flats[number]
            self._gathered = dict(zip(flat.weights, flat.wholes_in(self._gather(number)), strict=True))
        return self._gathered[weight]

    def _gather(self, number: int) -> Tensor:
        flat = self._flats[number]
        whole = flat.local.new_empty(flat.size)
        self._shards.start_all_gather(whole, flat.local).wait()
        return whole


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
