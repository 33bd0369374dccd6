"""All that the loop remembers besides tensors. A checkpoint stores it whole."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field
from typing import Any

from train_entry.config.experiment import Experiment
from train_entry.config.optimization import Plateau
from train_entry.config.training import Mode
from train_entry.training.plan import PLANNER_VERSION

_GROW_SCALE_AFTER = 2000


@dataclass
class Progress:
    micro_batches: int
    warmup_steps: int
    planner_version: int = PLANNER_VERSION
    step: int = 0
    """Steps done, which is also the position in the data."""
    validation_due: bool = False
    examples: int = 0
    tokens: int = 0
    loss_sum: float = 0.0
    loss_steps: int = 0
    """`loss_sum` is over this many steps: those since the last validation."""
    best: dict[str, Any] | None = None
    since_best: int = 0
    since_best_or_reduction: int = 0
    reductions: int = 0
    reduced_without_gain: bool = False
    ended_early: str | None = None
    loss_scale: float = 1.0
    steps_at_scale: int = 0
    last_train_loss: float | None = None
    last_metrics: dict[str, float | None] = field(default_factory=dict)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def after_step(self, loss: float, examples: int, tokens: int) -> None:
        self.step += 1
        self.examples += examples
        self.tokens += tokens
        self.loss_sum += loss
        self.loss_steps += 1

    def close_validation(self, metrics: Mapping[str, float]) -> None:
        self.last_metrics = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self.last_train_loss = self.loss_sum / self.loss_steps if self.loss_steps else None
        self.validation_due, self.loss_sum, self.loss_steps = False, 0.0, 0

    def after_fp16_step(self, overflowed: bool) -> None:
        self.steps_at_scale = 0 if overflowed else self.steps_at_scale + 1
        if overflowed:
            self.loss_scale /= 2
        elif self.steps_at_scale == _GROW_SCALE_AFTER:
            self.loss_scale, self.steps_at_scale = self.loss_scale * 2, 0

    def after_validation(self, experiment: Experiment, mode: Mode, value: float) -> bool:
        """Applies patience and the plateau schedule. Returns whether `value` is a new best."""
        sign = 1 if mode == "max" else -1
        if math.isfinite(value) and (self.best is None or sign * value > sign * self.best["value"]):
            self.best = {"step": self.step, "metric": experiment.validation.metric, "value": value}
            self.since_best = self.since_best_or_reduction = 0
            self.reduced_without_gain = False
            return True
        self.since_best += 1
        if experiment.validation.patience and self.since_best >= experiment.validation.patience:
            self.ended_early = f"no new best {experiment.validation.metric} in {self.since_best} validations"
        elif isinstance(experiment.schedule, Plateau) and self.step >= self.warmup_steps:
            self._on_plateau(experiment.schedule, experiment.optimizer.lr)
        return False

    def _on_plateau(self, keys: Plateau, peak: float) -> None:
        self.since_best_or_reduction += 1
        if self.since_best_or_reduction < keys.patience:
            return
        if keys.stop_if_no_gain and self.reduced_without_gain:
            self.ended_early = "a lowered learning rate brought no new best"
            return
        self.reductions += 1
        self.since_best_or_reduction, self.reduced_without_gain = 0, True
        rate = peak * keys.factor**self.reductions
        if rate < keys.min_lr and not math.isclose(rate, keys.min_lr):
            self.ended_early = f"the learning rate fell below schedule.min_lr ({keys.min_lr:g})"
