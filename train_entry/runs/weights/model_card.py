"""The model card, `podtrain.json`, which makes a model's folder usable away from its run."""

from typing import Any

from pydantic import model_validator

from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunFolder
from train_entry.runs.old_records import with_build_settings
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

    _convert = model_validator(mode="before")(with_build_settings)


def experiment_behind(path: Location) -> dict[str, Any] | None:
    """Returns the experiment of a run, or of a model folder that came from one; None for any other folder."""
    run = RunFolder(path)
    if run.exists():
        return run.experiment_values()
    card = ModelCard.read(path / CARD)
    return card.experiment if card else None
