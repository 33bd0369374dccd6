"""The keys that a student takes from its teacher's run."""

from typing import Any

from train_entry.config.section import ModelPath
from train_entry.runs.model_card import experiment_behind


def inherited_keys(teacher: ModelPath, own: dict[str, Any]) -> dict[str, Any]:
    """Returns the keys that suit the student's `own`, or none if the teacher was not trained by podtrain."""
    if teacher.on_hub:
        return {}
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
