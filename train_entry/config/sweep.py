"""The `sweep` section."""

import json
import math
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from train_entry.config.section import KeyProblem, Section

MAX_TRIALS = 10_000

_HOW_TRIALS_ARE_RANKED = ("validation", "validation.metric", "validation.mode")


class Range(Section):
    """A range to draw values from. They are whole numbers if both ends are."""

    min: int | float
    max: int | float
    log: bool = False

    @model_validator(mode="after")
    def _is_a_range(self) -> Self:
        if self.min >= self.max:
            raise KeyProblem("max", "must be above min.")
        if self.log and self.min <= 0:
            raise KeyProblem("min", "must be above 0 on a log scale.")
        return self


class Sweep(Section):
    """The settings to try, and how to search among them."""

    space: Annotated[dict[str, Range | Annotated[list[Any], Field(min_length=1)]], Field(min_length=1)]
    """A map from each dotted key to a list of its choices, or to a range."""
    sampler: Literal["grid", "random", "tpe"] = "tpe"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """The number of trials. The default is the whole grid, or 20 for another sampler."""
    parallel: Annotated[int, Field(ge=1, le=256)] = 1
    prune: bool = False
    """Whether to end a trial whose best score is worse than the finished trials' median at that validation."""

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        for key, choices in self.space.items():
            if key.split(".")[0] in ("name", "task", "output", "sweep", "storage") or key in _HOW_TRIALS_ARE_RANKED:
                raise KeyProblem("space", f"{key} must be the same in every trial.")
            if self.sampler == "grid" and isinstance(choices, Range):
                raise KeyProblem("space", f"a grid needs a list for {key}, not a range.")
        if self.count > MAX_TRIALS:
            raise KeyProblem("space", f"the grid is over the limit of {MAX_TRIALS:,} trials. Use another sampler.")
        return self

    @property
    def count(self) -> int:
        """The number of trials that will run: `trial_limit`, unless the space has fewer settings."""
        return min(self.combinations or MAX_TRIALS, self.trial_limit)

    @property
    def trial_limit(self) -> int:
        """The `trials` key, with its default filled in."""
        if self.trials:
            return self.trials
        return (self.combinations or MAX_TRIALS) if self.sampler == "grid" else 20

    @property
    def combinations(self) -> int | None:
        """The number of different settings in the space, or None if it has a range of real numbers."""
        sizes = []
        for choices in self.space.values():
            if isinstance(choices, list):
                sizes.append(len({json.dumps(choice, sort_keys=True) for choice in choices}))
            elif isinstance(choices.min, int) and isinstance(choices.max, int):
                sizes.append(choices.max - choices.min + 1)
            else:
                return None
        return math.prod(sizes)
