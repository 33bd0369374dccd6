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


def warmup_steps(keys: Schedule, total_steps: int) -> int:
    return keys.warmup_steps or math.ceil(round((keys.warmup_fraction or 0) * total_steps, 6))


@dataclass(frozen=True)
class LearningRate:
    keys: Any
    peak: float
    warmup: int
    total: int
    hidden_size: int | None = None

    def at(self, done: int, reductions: int = 0) -> float:
        """For the step after `done` steps, when the plateau schedule has lowered the rate `reductions` times."""
        keys, floor = self.keys, self.keys.min_lr
        if keys.type == "noam":
            step = done + 1
            rate = keys.factor * (self.hidden_size or 1) ** -0.5 * min(step**-0.5, step * self.warmup**-1.5)
            return float(rate if done < self.warmup else max(rate, floor))
        if done < self.warmup:
            return self.peak * done / self.warmup
        since = done - self.warmup
        share = min(1.0, since / max(1, self.total - self.warmup))
        match keys.type:
            case "linear":
                return self._towards_floor(1 - share)
            case "polynomial":
                return self._towards_floor((1 - share) ** keys.power)
            case "cosine":
                return self._towards_floor(_half_cosine(share))
            case "cosine_restarts":
                return self._towards_floor(_half_cosine(share * keys.cycles % 1 if share < 1 else 1))
            case "step":
                return float(max(floor, self.peak * keys.gamma ** (since // keys.step_size)))
            case "exponential":
                return float(max(floor, self.peak * keys.gamma**since))
            case "inverse_sqrt":
                return float(max(floor, self.peak * math.sqrt(self.warmup / done)))
            case "plateau":
                return float(self.peak * keys.factor**reductions)
            case "constant":
                return self.peak
        return float(max(floor, self.peak * self._own(since, self.total - self.warmup)))

    def check_warmup_fits(self) -> None:
        """Refuses a run in which no weight would move, and warns of one that ends within its warm-up."""
        if self.warmup < self.total:
            return
        key = "schedule.warmup_steps" if self.keys.warmup_steps else "schedule.warmup_fraction"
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
    def _own(self) -> Any:
        return import_object(self.keys.type)(**section_arguments(self.keys))

    def _towards_floor(self, height: float) -> float:
        return float(self.keys.min_lr + (self.peak - self.keys.min_lr) * height)


def _half_cosine(share: float) -> float:
    return (1 + math.cos(math.pi * share)) / 2
