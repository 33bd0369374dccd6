"""The model card, `podtrain.json`, which makes a model's folder usable away from its run."""

from typing import Any

from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location
from train_entry.storage.records import Record

CARD = "podtrain.json"


class ModelCard(Record):
    """The record of how a saved model was made."""

    format: int = 1
    experiment: dict[str, Any]
    """The sections that say how the model was made."""
    revisions: dict[str, str]
    """The commit of each model and data set on the hub."""
    first_version: str = FIRST_RELEASE
    """The version of podtrain that began the run."""


def experiment_behind(path: Location) -> dict[str, Any] | None:
    """Returns the experiment of a run, or of a model folder that came from one; None for any other folder."""
    run = RunFolder(path)
    if run.exists():
        return run.experiment_values()
    card = ModelCard.read(path / CARD)
    return card.experiment if card else None
