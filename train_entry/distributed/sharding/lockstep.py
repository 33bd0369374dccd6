"""Orders the all-gathers of a sharded model, so that ranks whose passes differ do not deadlock.

FSDP2 expects all ranks to gather the same units in the same order. But one rank may have no batch, another may need
more passes for its own, and generations end at different tokens. So before each gather the ranks agree on which unit
comes next, and those that do not need it send their part all the same.
"""

from collections.abc import Callable

from train_entry.distributed.ranks import Ranks

_NO_UNIT = 2**62


class Lockstep:
    """The order of gathers among the ranks that hold one copy of the model."""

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
