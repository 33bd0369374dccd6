"""Writes the files of `model/` to a local folder."""

import contextlib
import errno
from pathlib import Path

import safetensors
from torch import nn

from train_entry.errors import StorageError, first_line
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage.scratch import give_usual_mode
from train_entry.tasks.base import Task
from train_entry.tasks.capabilities import StreamsWeights

_NOT_ON_THE_CARD = ("output", "cluster", "storage", "logging", "checkpoint", "sweep")


def write_model(task: Task, model: nn.Module, folder: Path) -> None:
    """Saves the model to an empty folder through its task, with the card that makes it usable away from its run."""
    sections = {key: value for key, value in task.experiment.to_dict().items() if key not in _NOT_ON_THE_CARD}
    card = ModelCard(experiment=sections, revisions=dict(task.context.revisions), build=task.context.build)
    # Any other task's `save` may need all the weights at once, as ordinary tensors.
    streams_weights = isinstance(task, StreamsWeights) and task.save.__module__.startswith("train_entry.")
    sharding = None if streams_weights else task.adaptations.sharding
    try:
        with sharding.gathered_on_cpu() if sharding else contextlib.nullcontext():
            task.save(model, folder)
        (folder / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")
        give_usual_mode(folder, like=folder / CARD)
    except (OSError, safetensors.SafetensorError) as error:
        if getattr(error, "errno", None) != errno.ENOSPC and "No space" not in str(error):
            raise
        raise StorageError(f"Cannot write the model to {folder}: the disk is full ({first_line(error)}).") from error
