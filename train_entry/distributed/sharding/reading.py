"""Gathers a sharded model's weights for an export, in their own dtype and in whatever order a rank reads them."""

from collections.abc import Sequence

from torch import Tensor

from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.layout import FlatWeights, ShardedWeight


class WeightReader:
    """Keeps one flat's weights at a time. Before each gather, the ranks agree on the lowest flat that any asks for."""

    def __init__(self, flats: Sequence[FlatWeights], shards: Ranks) -> None:
        self._flats = flats
        self._shards = shards
        self._numbers = {weight: number for number, flat in enumerate(flats) for weight in flat.weights}
        self._gathered: dict[ShardedWeight, Tensor] = {}

    def read(self, weight: ShardedWeight) -> Tensor:
        if weight not in self._gathered:
            number, self._gathered = self._numbers[weight], {}
            self._wait_for_turn(number)
            flat = self._flats[number]
            self._gathered = dict(zip(flat.weights, flat.wholes_in(self._gather(number)), strict=True))
        return self._gathered[weight]

    def serve_others(self) -> None:
        """Takes part in the other ranks' gathers until each of them has called this too."""
        self._wait_for_turn(len(self._flats))

    def _wait_for_turn(self, number: int) -> None:
        while (chosen := self._shards.minimum(number)) != number:
            self._gather(chosen)

    def _gather(self, number: int) -> Tensor:
        flat = self._flats[number]
        whole = flat.local.new_empty(flat.size)
        self._shards.start_all_gather(whole, flat.local).wait_on_stream()
        self._shards.synchronize()
        return whole
