"""The `distill` section, and the keys that a student takes from its teacher's run."""

from typing import Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat

from train_entry.config.section import ModelPath, Section
from train_entry.config.training import Fraction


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


def inherited_keys(teacher: ModelPath, own: dict[str, Any]) -> dict[str, Any]:
    """Nothing if the teacher was not trained by podtrain."""
    if teacher.on_hub:
        return {}
    from train_entry.runs.model_card import experiment_behind

    theirs = experiment_behind(teacher) or {}
    keys: dict[str, Any] = {
        section: dict(theirs[section]) for section in ("data", "train", "optimizer", "schedule") if section in theirs
    }
    for section in ("optimizer", "schedule"):
        # Each type has keys of its own, so only the shared ones suit another.
        chosen = own.get(section, {}).get("type") if isinstance(own.get(section), dict) else None
        if section in keys and chosen not in (None, keys[section].get("type")):
            shared = ("lr", "weight_decay", "warmup_steps", "warmup_fraction", "min_lr")
            keys[section] = {key: value for key, value in keys[section].items() if key in shared}
    for about_the_teachers_model in ("init_from", "device"):
        keys.get("train", {}).pop(about_the_teachers_model, None)
    return keys if theirs.get("task") == own.get("task") else {}
