"""The callbacks that a program gives to the `Trainer`, and the result that they get."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from train_entry.training.trainer import Trainer


@dataclass(frozen=True)
class Result:
    """Where the run stands after a validation."""

    step: int
    epoch: float
    """The epochs that are done; 1.5 is half way through the second."""
    train_loss: float | None
    """The mean training loss since the validation before."""
    val_loss: float | None
    metrics: dict[str, float]


class Callback:
    """Hooks that the `Trainer` calls. Override what you need.

    Every process calls its own callbacks, with the same values.
    """

    def on_step(self, trainer: Trainer, step: int, losses: Mapping[str, float]) -> None:
        """Called after each update of the weights."""

    def on_validation(self, trainer: Trainer, result: Result) -> bool | None:
        """Called after each validation. Returning True, on any process, ends the run as patience would."""
        return None

    def on_end(self, trainer: Trainer, result: Result) -> None:
        """Called after the run has finished and all is stored."""
