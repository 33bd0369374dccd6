"""Writes the files of `model/`."""

import errno
from pathlib import Path

import safetensors
from torch import nn

from train_entry.errors import StorageError, first_line
from train_entry.runs.model_card import CARD, ModelCard
from train_entry.tasks.base import Task

_NOT_ON_THE_CARD = ("output", "cluster", "storage", "logging", "checkpoint", "sweep")


def save_model_folder(task: Task, model: nn.Module, folder: Path) -> dict[str, Path]:
    """Returns the model's files by their names."""
    sections = {key: value for key, value in task.experiment.to_dict().items() if key not in _NOT_ON_THE_CARD}
    context = task.context
    card = ModelCard(experiment=sections, revisions=dict(context.revisions), first_version=context.first_version)
    try:
        task.save(model, folder)
        (folder / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")
    except (OSError, safetensors.SafetensorError) as error:
        if getattr(error, "errno", None) != errno.ENOSPC and "No space" not in str(error):
            raise
        raise StorageError(f"Cannot write the model to {folder}: the disk is full ({first_line(error)}).") from error
    saved = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
    return saved | dict(task.attachments())
