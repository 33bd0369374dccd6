"""The keys that a student takes from its teacher's run."""

from typing import Any

from train_entry.config.section import ModelPath
from train_entry.runs.weights.model_card import experiment_behind


def inherited_keys(teacher: ModelPath, student: dict[str, Any]) -> dict[str, Any]:
    """Returns the sections of the teacher's experiment that serve as defaults for the `student` experiment.

    There are none if the teacher was not trained by podtrain, or was trained for another task.
    """
    if teacher.on_hub:
        return {}
    teacher_values = experiment_behind(teacher) or {}
    keys: dict[str, Any] = {
        section: dict(teacher_values[section])
        for section in ("data", "train", "optimizer", "schedule")
        if section in teacher_values
    }
    for section in ("optimizer", "schedule"):
        # Each type has keys of its own, so only the shared ones suit another.
        chosen = student.get(section, {}).get("type") if isinstance(student.get(section), dict) else None
        if section in keys and chosen not in (None, keys[section].get("type")):
            shared = ("lr", "weight_decay", "warmup_steps", "warmup_fraction", "min_lr")
            keys[section] = {key: value for key, value in keys[section].items() if key in shared}
    for key in ("init_from", "device", "shard"):  # these are about the teacher's own model
        keys.get("train", {}).pop(key, None)
    return keys if teacher_values.get("task") == student.get("task") else {}
