"""The `optimizer` and `schedule` sections. Each type has its own keys."""

from typing import Annotated, ClassVar, Self

from pydantic import ConfigDict, Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from train_entry.config.loop import Fraction
from train_entry.config.section import KeyProblem, Section

BelowOne = Annotated[float, Field(ge=0, lt=1)]
Decay = Annotated[float, Field(gt=0, le=1)]


class Optimizer(Section):
    """The keys that every optimizer has."""

    can_shard: ClassVar[bool] = True
    """Whether it updates each number by itself, and so can take flat pieces of the weights."""

    type: str = "adamw"
    lr: PositiveFloat = 1e-3
    weight_decay: NonNegativeFloat = 0
    """The weight decay, which is never applied to biases and norm weights."""


class Sgd(Optimizer):
    momentum: NonNegativeFloat = 0
    dampening: Fraction = 0
    nesterov: bool = False

    @model_validator(mode="after")
    def _nesterov_has_momentum(self) -> Self:
        if self.nesterov and (not self.momentum or self.dampening):
            raise KeyProblem("nesterov", "needs a momentum above 0, and no dampening.")
        return self


class Radam(Optimizer):
    betas: Annotated[list[BelowOne], Field(min_length=2, max_length=2)] = [0.9, 0.999]
    eps: PositiveFloat = 1e-8


class Adam(Radam):
    amsgrad: bool = False


class Muon(Radam):
    """Muon for the hidden matrices. AdamW trains the other weights, with `betas` and `eps`."""

    can_shard = False

    muon_lr: PositiveFloat | None = None
    """The peak rate of the hidden matrices. The default is `lr`, or three times that for LoRA's factors."""
    momentum: BelowOne = 0.95
    nesterov: bool = True
    ns_steps: Annotated[int, Field(ge=1, lt=100)] = 5
    """The Newton-Schulz iterations that orthogonalize an update."""


class Adagrad(Optimizer):
    lr_decay: NonNegativeFloat = 0
    initial_accumulator_value: NonNegativeFloat = 0
    eps: PositiveFloat = 1e-10


class Adadelta(Optimizer):
    lr: PositiveFloat = 1.0
    rho: Fraction = 0.9
    eps: PositiveFloat = 1e-6


class Rmsprop(Optimizer):
    alpha: Fraction = 0.99
    eps: PositiveFloat = 1e-8
    momentum: NonNegativeFloat = 0
    centered: bool = False


class OwnOptimizer(Optimizer):
    """An optimizer of the user's own. `type` is module:Class, and the other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    can_shard = False


FUSED_OPTIMIZERS = ("sgd", "adam", "adamw")
OPTIMIZERS: dict[str, type[Optimizer]] = {
    "sgd": Sgd,
    "adam": Adam,
    "adamw": Adam,
    "muon": Muon,
    "radam": Radam,
    "adagrad": Adagrad,
    "adadelta": Adadelta,
    "rmsprop": Rmsprop,
}


class Schedule(Section):
    """The keys that every learning-rate schedule has."""

    type: str = "constant"
    warmup_steps: NonNegativeInt | None = None
    warmup_fraction: Fraction | None = None
    min_lr: NonNegativeFloat = 0

    @model_validator(mode="after")
    def _one_warmup(self) -> Self:
        self.at_most_one("warmup_steps", "warmup_fraction")
        return self


class CosineRestarts(Schedule):
    cycles: PositiveInt = 2


class Step(Schedule):
    step_size: PositiveInt
    """The steps between drops of the learning rate."""
    gamma: Decay = 0.1


class Exponential(Schedule):
    gamma: Decay
    """The factor by which each step multiplies the learning rate."""


class Polynomial(Schedule):
    power: PositiveFloat = 1.0


class InverseSqrt(Schedule):
    @model_validator(mode="after")
    def _has_warmup(self) -> Self:
        if not (self.warmup_steps or self.warmup_fraction):
            raise KeyProblem("warmup_steps", f"the {self.type} schedule needs warm-up steps, above 0.")
        return self


class Noam(InverseSqrt):
    factor: PositiveFloat = 1.0


class Plateau(Schedule):
    factor: Annotated[float, Field(gt=0, lt=1)] = 0.1
    patience: PositiveInt = 3
    stop_if_no_gain: bool = False


class OwnSchedule(Schedule):
    """A schedule of the user's own. `type` is module:Class, and the other keys are its arguments.

    An instance is called with the steps done since warm-up, and the total of steps after warm-up.
    """

    model_config = ConfigDict(extra="allow")


SCHEDULES: dict[str, type[Schedule]] = {
    "constant": Schedule,
    "linear": Schedule,
    "cosine": Schedule,
    "cosine_restarts": CosineRestarts,
    "step": Step,
    "exponential": Exponential,
    "polynomial": Polynomial,
    "inverse_sqrt": InverseSqrt,
    "noam": Noam,
    "plateau": Plateau,
}
