"""The model card, `podtrain.json`, which makes a model's folder usable away from its run, and tells how it was made."""

from typing import Any

from pydantic import model_validator

from train_entry.config.section import ModelPath
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder
from train_entry.runs.old_records import with_build_settings
from train_entry.runs.weights.withheld_paths import with_known_paths
from train_entry.storage import Location
from train_entry.storage.records import Record

CARD = "podtrain.json"


class ModelCard(Record):
    """The record of how a saved model was made."""

    format: int = 2
    experiment: dict[str, Any]
    """The sections that say how the model was made."""
    revisions: dict[str, str]
    """The commit of each model and data set on the hub."""
    build: BuildSettings = BuildSettings()
    token_budget: int | None = None
    """The most tokens in one of the run's validation batches."""
    fast_path: bool = True
    """Whether the run took podtrain's fast path."""

    _convert = model_validator(mode="before")(with_build_settings)


def experiment_behind(path: Location) -> dict[str, Any] | None:
    """Returns the experiment of a run, or of a model folder that came from one; None for any other folder."""
    run = RunFolder(path)
    if run.exists():
        return run.experiment_values()
    card = ModelCard.read(path / CARD)
    return with_known_paths(card.experiment) if card else None


def inherited_keys(teacher: ModelPath, student: dict[str, Any]) -> dict[str, Any]:
    """Returns the sections of the teacher's experiment that serve as defaults for the `student` experiment.

    There are none if the teacher was not trained by podtrain, or was trained for another task.
    """
    values = None if teacher.on_hub else experiment_behind(teacher)
    if not values or values.get("task") != student.get("task"):
        return {}
    sections = ("data", "train", "optimizer", "schedule")
    keys: dict[str, Any] = {name: dict(values[name]) for name in sections if name in values}
    for section in ("optimizer", "schedule"):
        # Each type has keys of its own, so only the shared ones suit another.
        chosen = student.get(section, {}).get("type") if isinstance(student.get(section), dict) else None
        if section in keys and chosen not in (None, keys[section].get("type")):
            shared = ("lr", "weight_decay", "warmup_steps", "warmup_fraction", "min_lr")
            keys[section] = {key: value for key, value in keys[section].items() if key in shared}
    for key in ("init_from", "device", "shard"):  # these are about the teacher's own model
        keys.get("train", {}).pop(key, None)
    return keys
