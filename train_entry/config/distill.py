"""The `distill` section."""

from typing import Literal

from pydantic import NonNegativeFloat, PositiveFloat

from train_entry.config.loop import Fraction
from train_entry.config.section import ModelPath, Section


class Distill(Section):
    teacher: ModelPath
    """A run, or a fine-tuned model."""
    loss: Literal["kd_ce", "kd_mse"] = "kd_ce"
    temperature_schedule: Literal["constant", "flsw", "cwsm"] = "flsw"
    temperature: PositiveFloat = 8
    beta: NonNegativeFloat = 1
    gamma: PositiveFloat = 1
    hard_weight: Literal["anneal"] | Fraction = "anneal"
    """The weight of the true labels. Annealed, it is the share of the steps that are done."""
    inherit: bool = True
    """Whether keys come from the teacher's run. False once they have, so that a resolved file stays as it is."""
