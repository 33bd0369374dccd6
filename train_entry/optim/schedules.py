"""The learning rate, as a pure function of the steps done."""

import functools
import math
from dataclasses import dataclass
from typing import Any

from train_entry.config.optimization import Schedule
from train_entry.config.plugins import section_arguments
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.importing import import_object


def warmup_steps(config: Schedule, total_steps: int) -> int:
    """Returns the length of the warm-up in steps, whether the config gives steps or a fraction of the run."""
    return config.warmup_steps or math.ceil(round((config.warmup_fraction or 0) * total_steps, 6))


@dataclass(frozen=True)
class LearningRate:
    """A schedule with its peak rate, and the steps of its warm-up and of the whole run."""

    config: Any
    peak: float
    warmup: int
    total: int
    hidden_size: int | None = None

    def at(self, done: int, reductions: int = 0) -> float:
        """Returns the rate for the step after `done` steps. `reductions` counts the plateau schedule's cuts so far."""
        config, floor = self.config, self.config.min_lr
        if config.type == "noam":
            step = done + 1
            rate = config.factor * (self.hidden_size or 1) ** -0.5 * min(step**-0.5, step * self.warmup**-1.5)
            return float(rate if done < self.warmup else max(rate, floor))
        if done < self.warmup:
            return self.peak * done / self.warmup
        after_warmup = done - self.warmup
        progress = min(1.0, after_warmup / max(1, self.total - self.warmup))
        match config.type:
            case "linear":
                return self._towards_floor(1 - progress)
            case "polynomial":
                return self._towards_floor((1 - progress) ** config.power)
            case "cosine":
                return self._towards_floor(_half_cosine(progress))
            case "cosine_restarts":
                return self._towards_floor(_half_cosine(progress * config.cycles % 1 if progress < 1 else 1))
            case "step":
                return float(max(floor, self.peak * config.gamma ** (after_warmup // config.step_size)))
            case "exponential":
                return float(max(floor, self.peak * config.gamma**after_warmup))
            case "inverse_sqrt":
                return float(max(floor, self.peak * math.sqrt(self.warmup / done)))
            case "plateau":
                return float(self.peak * config.factor**reductions)
            case "constant":
                return self.peak
        return float(max(floor, self.peak * self._user_schedule(after_warmup, self.total - self.warmup)))

    def check_warmup_fits(self) -> None:
        """Refuses a run in which no weight would move, and warns of one that ends within its warm-up."""
        if self.warmup < self.total:
            return
        key = "schedule.warmup_steps" if self.config.warmup_steps else "schedule.warmup_fraction"
        highest = self.at(self.total - 1)
        if highest == 0:
            raise InputError(
                f"{key}: the warm-up starts from a learning rate of 0, and the run has only one step, so no weight "
                "would move. Remove the warm-up, or train for more steps."
            )
        log.warning(
            "%s: the warm-up of %d steps covers the whole run of %d, so the learning rate rises only to %.3g.",
            key,
            self.warmup,
            self.total,
            highest,
        )

    @functools.cached_property
    def _user_schedule(self) -> Any:
        return import_object(self.config.type)(**section_arguments(self.config))

    def _towards_floor(self, fraction: float) -> float:
        """Returns the rate that lies `fraction` of the way from `min_lr` up to the peak."""
        return float(self.config.min_lr + (self.peak - self.config.min_lr) * fraction)


def _half_cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2
