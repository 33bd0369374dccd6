"""The `distill` section."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from train_entry.config.loop import Fraction
from train_entry.config.section import ModelPath, Section


class Distill(Section):
    """The teacher that the model learns from, and the loss between the two."""

    teacher: ModelPath
    """The teacher's run, or a fine-tuned model."""
    loss: Literal["kd_ce", "kd_mse"] = "kd_ce"
    temperature_schedule: Literal["constant", "flsw", "cwsm"] = "flsw"
    temperature: PositiveFloat = 8
    beta: NonNegativeFloat = 1
    gamma: PositiveFloat = 1
    hard_weight: Literal["anneal"] | Fraction = "anneal"
    """The weight of the true labels. With anneal, it is the fraction of the steps that are done."""
    inherit: bool = True
    """Whether unset keys are taken from the teacher's run. A resolved file has them, and says false."""
