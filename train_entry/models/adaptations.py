"""What podtrain has done to the model that trains. This module imports no torch, since every `Task` holds its value."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from train_entry.console import log

if TYPE_CHECKING:
    from train_entry.distributed.sharding.weights import ShardedModel
    from train_entry.models.lora.adapter import Adapter
    from train_entry.models.memory.recomputing import Recomputation


@dataclass
class FastPath:
    """The switch between podtrain's own forward passes and the stock model's. A run's check of them sets it."""

    is_on: bool = True


@dataclass(frozen=True)
class Adaptations:
    """The changes to a model that the code which runs or saves it must know of.

    The build pipeline returns them with the model, and `prepare` adds the strategy's sharding.
    """

    adapter: Adapter | None = None
    has_device_map: bool = False
    is_compiled: bool = False
    sharding: ShardedModel | None = None
    fast_path: FastPath = field(default_factory=FastPath)
    recomputation: Recomputation | None = None
    """What chooses the layers to recompute, if the memory decides that."""

    @property
    def may_pack(self) -> bool:
        """Whether a packed forward pass may replace the model's own. It would skip the hooks of a device map."""
        return self.fast_path.is_on and not self.has_device_map

    def weights_in_use(self) -> contextlib.AbstractContextManager[None]:
        """Wraps passes through the model outside a training step. For a sharded model, this is a collective."""
        return self.sharding.in_use() if self.sharding else contextlib.nullcontext()

    def readable_weights(self) -> contextlib.AbstractContextManager[None]:
        """Lets a rank read the whole weights, for an export. All ranks that share a sharded copy must enter it."""
        return self.sharding.readable() if self.sharding else contextlib.nullcontext()


UNADAPTED = Adaptations()
"""The value for a model that is as it was loaded."""
STOCK = Adaptations(fast_path=FastPath(is_on=False))
"""The same, for one whose fast path has failed its check."""


def warn_of_stock_path(fault: str) -> None:
    log.warning(
        "podtrain's fast path does not match the stock model here: %s. So the model takes the stock path, which is "
        "slower and needs more memory. Please report this, with the file that `podtrain selftest` writes.",
        fault,
    )
