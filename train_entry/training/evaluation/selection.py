"""Chooses the best model from the validation scores, and applies patience and the plateau schedule."""

import math
from dataclasses import dataclass
from typing import Any

from train_entry.config.loop import Validation
from train_entry.config.optimization import Plateau
from train_entry.optim.schedules import LearningRate


@dataclass
class ModelSelection:
    """What the validations so far have decided."""

    best: dict[str, Any] | None = None
    """The step, metric and value of the best validation."""
    best_loss: float | None = None
    """Its loss, which decides a tie in the metric."""
    scorer_digest: str | None = None
    """A digest of the scorer's code that gave the value, if a scorer did."""
    since_best: int = 0
    since_best_or_reduction: int = 0
    reductions: int = 0
    """How often the plateau schedule has lowered the learning rate."""
    reduced_without_gain: bool = False
    ended_early: str | None = None
    """Why the run ends before its last step, if it does."""

    def forget_best(self) -> None:
        """Forgets the best score, and the validations that have failed to beat it."""
        self.best = self.best_loss = None
        self.since_best = self.since_best_or_reduction = 0
        self.reduced_without_gain = False

    def observe(self, config: Validation, rate: LearningRate, step: int, value: float, loss: float) -> bool:
        """Takes a validation's score and loss, and returns whether it is a new best. `config.mode` must be set.

        A tie goes to the lower loss. It is no gain for patience and the plateau schedule, or a metric at its ceiling
        would never end a run.
        """
        sign = 1 if config.mode == "max" else -1
        is_gain = math.isfinite(value) and (self.best is None or sign * value > sign * self.best["value"])
        is_tie = self.best is not None and value == self.best["value"]
        is_best = is_gain or (is_tie and self.best_loss is not None and loss < self.best_loss)
        if is_gain:
            self.forget_best()
        else:
            self._without_gain(config, rate, step)
        if is_best:
            self.best, self.best_loss = {"step": step, "metric": config.metric, "value": value}, loss
        return is_best

    def _without_gain(self, config: Validation, rate: LearningRate, step: int) -> None:
        self.since_best += 1
        if config.patience and self.since_best >= config.patience:
            self.ended_early = f"no new best {config.metric} in {self.since_best} validations"
        elif isinstance(rate.config, Plateau) and step >= rate.warmup:
            self._on_plateau(rate.config, rate.peak)

    def _on_plateau(self, plateau: Plateau, peak_lr: float) -> None:
        self.since_best_or_reduction += 1
        if self.since_best_or_reduction < plateau.patience:
            return
        if plateau.stop_if_no_gain and self.reduced_without_gain:
            self.ended_early = "a lowered learning rate brought no new best"
            return
        self.reductions += 1
        self.since_best_or_reduction, self.reduced_without_gain = 0, True
        lr = peak_lr * plateau.factor**self.reductions
        if lr < plateau.min_lr and not math.isclose(lr, plateau.min_lr):
            self.ended_early = f"the learning rate fell below schedule.min_lr ({plateau.min_lr:g})"
