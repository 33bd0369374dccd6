"""`podtrain.json`, which makes a model's folder usable away from its run."""

from typing import Any

from train_entry.runs.records import Record

CARD = "podtrain.json"


class ModelCard(Record):
    experiment: dict[str, Any]
    """The sections that say how the model was made."""
    revisions: dict[str, str]
