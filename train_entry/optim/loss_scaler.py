"""Dynamic loss scaling, which keeps small fp16 gradients from rounding to zero."""

from dataclasses import dataclass
from typing import Self

_FIRST_SCALE = 2.0**16
_LOWEST_SCALE = 2.0**-10
_GROW_AFTER_STEPS = 2000


@dataclass
class LossScaler:
    """The factor on the loss. It stays 1 unless the precision is fp16."""

    loss_scale: float = 1.0
    steps_at_scale: int = 0

    @classmethod
    def for_precision(cls, precision: str) -> Self:
        """Returns the scaler that a run in this precision starts with."""
        return cls(_FIRST_SCALE if precision == "fp16" else 1.0)

    @property
    def can_shrink(self) -> bool:
        """Whether an overflow may still be the scale's fault, and not the model's."""
        return self.loss_scale >= _LOWEST_SCALE

    def update(self, overflowed: bool) -> None:
        """Halves the scale after an overflow, and doubles it after many steps without one."""
        self.steps_at_scale = 0 if overflowed else self.steps_at_scale + 1
        if overflowed:
            self.loss_scale /= 2
        elif self.steps_at_scale == _GROW_AFTER_STEPS:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0
