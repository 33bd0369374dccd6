"""Writes the files of `model/` to a local folder."""

import contextlib
import errno
from collections.abc import Mapping
from pathlib import Path

import safetensors
from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.errors import StorageError, first_line
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage.scratch import give_usual_mode
from train_entry.tasks.base import Task
from train_entry.tasks.capabilities import StreamsWeights

_NOT_ON_THE_CARD = ("output", "cluster", "storage", "logging", "checkpoint", "sweep")


class ModelExporter:
    """Saves a model through its task, with the card that makes the folder usable away from its run."""

    def __init__(self, task: Task, experiment: Experiment, context: Context) -> None:
        sections = {key: value for key, value in experiment.to_dict().items() if key not in _NOT_ON_THE_CARD}
        self._task = task
        self._card = ModelCard(experiment=sections, revisions=dict(context.revisions), build=context.build)

    def attachments(self) -> Mapping[str, Path]:
        """Returns the files that belong to every export, and already exist, by their names in `model/`."""
        return self._task.attachments()

    def export(self, model: nn.Module, folder: Path) -> None:
        """Writes the model to an empty folder."""
        try:
            # Any other task's `save` may need all the weights at once, as ordinary tensors.
            is_built_in = self._task.save.__module__.startswith("train_entry.")
            sharding = (
                None if is_built_in and isinstance(self._task, StreamsWeights) else self._task.adaptations.sharding
            )
            with sharding.gathered_on_cpu() if sharding else contextlib.nullcontext():
                self._task.save(model, folder)
            (folder / CARD).write_text(self._card.model_dump_json(indent=1), encoding="utf-8")
            give_usual_mode(folder, like=folder / CARD)
        except (OSError, safetensors.SafetensorError) as error:
            if getattr(error, "errno", None) != errno.ENOSPC and "No space" not in str(error):
                raise
            raise StorageError(
                f"Cannot write the model to {folder}: the disk is full ({first_line(error)})."
            ) from error

    def files_in(self, folder: Path) -> dict[str, Path]:
        """Returns all the files of the model that was exported to `folder`, by their names in `model/`."""
        saved = {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}
        return saved | dict(self.attachments())
