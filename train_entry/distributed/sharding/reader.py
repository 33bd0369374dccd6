"""Reads a sharded model's whole weights one after the other, for an export."""

from collections.abc import Sequence

from torch import Tensor

from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.layout import FlatWeights, Weight
from train_entry.distributed.sharding.lockstep import Lockstep


class WeightReader:
    """Gathers weights in their own type, which FSDP2 does not under autocast. It keeps only the latest."""

    def __init__(self, flats: Sequence[FlatWeights], shards: Ranks) -> None:
        self._flats = flats
        self._shards = shards
        self._numbers = {weight: number for number, flat in enumerate(flats) for weight in flat.weights}
        self._lockstep = Lockstep(shards, self._gather)
        self._gathered: dict[Weight, Tensor] = {}

    def read(self, weight: Weight) -> Tensor:
        if weight not in self._gathered:
            number, self._gathered = self._numbers[weight], {}
            self._lockstep.wait_for_turn(number)
            flat = self._flats[number]
            self._gathered = dict(zip(flat.weights, flat.wholes_in(self._gather(number)), strict=True))
        return self._gathered[weight]

    def serve_others(self) -> None:
        self._lockstep.serve_others()

    def _gather(self, number: int) -> Tensor:
        flat = self._flats[number]
        whole = flat.local.new_empty(flat.size)
        self._shards.start_all_gather(whole, flat.local).wait()
        return whole
