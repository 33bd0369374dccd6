"""The `sweep` section."""

import json
import math
from collections.abc import Iterable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from train_entry.config.section import KeyProblem, Section

MAX_TRIALS = 10_000
CONSTANT_CONTROLS = ("majority", "mean")
"""The values of `model.control` that make the model a constant, on which no key but the data's has an effect."""

_HOW_TRIALS_ARE_RANKED = ("validation", "validation.metric", "validation.mode")
_SECTIONS = ("model", "data", "train", "optimizer", "schedule", "validation", "checkpoint", "logging", "cluster")

Seed = Annotated[int, Field(ge=0, lt=2**63)]
_Name = Annotated[str, Field(min_length=1, max_length=64)]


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

    space: dict[str, Range | Annotated[list[Any], Field(min_length=1)]] = Field(default_factory=dict)
    """A map from each dotted key to a list of its choices, or to a range."""
    seeds: Annotated[list[Seed], Field(min_length=1)] | None = None
    """The seeds that each setting runs with."""
    variants: Annotated[dict[_Name, dict[str, Any]], Field(min_length=1)] | None = None
    """A map from each variant's name to the dotted keys that it sets."""
    sampler: Literal["grid", "random", "tpe"] = "tpe"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    """The number of settings to draw from the space. The default is the whole grid, or 20 for another sampler."""
    parallel: Annotated[int, Field(ge=1, le=256)] = 1
    prune: bool = False
    """Whether to end a trial whose best score is worse than the finished trials' median at that validation."""

    @field_validator("variants", mode="before")
    @classmethod
    def _as_dotted_keys(cls, variants: Any) -> Any:
        """A variant may be left empty, or be written in sections, which would otherwise replace the file's."""
        if not isinstance(variants, dict):
            return variants
        return {str(name): _dotted(keys) if isinstance(keys, dict) else keys or {} for name, keys in variants.items()}

    @model_validator(mode="after")
    def _can_be_repeated(self) -> Self:
        if not (self.space or self.repeats):
            raise KeyProblem("space", "a sweep needs a space, seeds or variants. Add one of them.")
        if self.prune and self.repeats:
            raise KeyProblem("prune", "a mean over seeds or a table of variants needs every trial whole. Remove it.")
        variants = list((self.variants or {}).values())
        for keys in variants:
            _check_may_differ("variants", keys)
        if self.seeds and len(set(self.seeds)) < len(self.seeds):
            raise KeyProblem("seeds", "a seed is there twice, and would give the same run. Keep one.")
        if self.seeds and any("seed" in keys for keys in (self.space, *variants)):
            raise KeyProblem("seeds", "the space or a variant sets seed too. Remove it there.")
        takes_space = (
            not any(variant_sets(keys, key) for key in self.space)
            and keys.get("model.control") not in CONSTANT_CONTROLS
            for keys in variants
        )
        if self.space and variants and not any(takes_space):
            raise KeyProblem(
                "variants", "none leaves all the keys of the space to vary. Add one that does, as `main: {}`."
            )
        return self

    @model_validator(mode="after")
    def _can_be_searched(self) -> Self:
        _check_may_differ("space", self.space)
        for key, choices in self.space.items():
            if self.sampler == "grid" and isinstance(choices, Range):
                raise KeyProblem("space", f"a grid needs a list for {key}, not a range.")
        settings = min(self.combinations or MAX_TRIALS, self.trial_limit)
        if settings * len(self.seeds or [0]) * len(self.variants or [0]) > MAX_TRIALS:
            raise KeyProblem("space", f"the grid is over the limit of {MAX_TRIALS:,} trials. Use another sampler.")
        return self

    @property
    def repeats(self) -> bool:
        """Whether each setting of the space is run for several seeds or variants."""
        return bool(self.seeds or self.variants)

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


def variant_sets(variant: Mapping[str, Any], key: str) -> bool:
    """Returns whether a variant sets a dotted key: by its name, within a map, or by replacing that map."""
    for name, value in variant.items():
        is_above = key.startswith(f"{name}.")
        if name == key or (
            is_above and (not isinstance(value, dict) or variant_sets(value, key.removeprefix(f"{name}.")))
        ):
            return True
    return False


def _dotted(keys: dict[Any, Any]) -> dict[Any, Any]:
    found: dict[Any, Any] = {}
    for key, value in keys.items():
        is_section = key in _SECTIONS and isinstance(value, dict)
        found |= {f"{key}.{name}": each for name, each in value.items()} if is_section else {key: value}
    return found


def _check_may_differ(blamed: str, keys: Iterable[str]) -> None:
    for key in keys:
        if key.split(".")[0] in ("name", "task", "output", "sweep", "storage") or key in _HOW_TRIALS_ARE_RANKED:
            raise KeyProblem(blamed, f"{key} must be the same in every trial.")
