"""The one way in which a run's state is saved and loaded."""

import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn

from train_entry.checkpointing.export import ModelExporter
from train_entry.checkpointing.restore import restore_newest
from train_entry.checkpointing.state import flatten_state
from train_entry.checkpointing.writer import RunWriter
from train_entry.config.experiment import Experiment
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.runs.best_model import NO_MODEL
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import MetricRow
from train_entry.runs.inputs import InputsInUse
from train_entry.supervision.stats import Heartbeat


class Checkpointer:
    """Saves and loads a model and its optimizer, with the best model and the metrics that go with them.

    Every rank makes the same calls, and the strategy says which pieces each of them stores. Saving only copies the
    tensors, and a background thread uploads the copy.
    """

    def __init__(
        self,
        experiment: Experiment,
        model: nn.Module,
        optimizer: torch.optim.Optimizer,
        exporter: ModelExporter,
        ranks: Ranks,
        strategy: ParallelStrategy,
    ) -> None:
        self._experiment = experiment
        self._folder = RunFolder(experiment.output)
        self._model = model
        self._optimizer = optimizer
        self._exporter = exporter
        self._ranks = ranks
        self._strategy = strategy
        self._loaded_step, self._loaded_best_model = 0, NO_MODEL
        self._writer: RunWriter | None = None

    def load(self, knows_progress: Callable[[Mapping[str, Any]], bool]) -> dict[str, Any] | None:
        """Loads the newest whole checkpoint, and returns the `progress` that was saved with it. None if there is none.

        A checkpoint whose progress fails `knows_progress` is refused as that of a later release.
        """
        manifest = restore_newest(
            self._folder.checkpoints, self._model, self._optimizer, self._ranks, self._strategy, knows_progress
        )
        if manifest is None:
            return None
        self._loaded_step, self._loaded_best_model = manifest.step, manifest.model
        return dict(manifest.state["progress"])

    def begin_attempt(self, attempt_id: str, scratch: Path, heartbeat: Heartbeat) -> None:
        """Starts to write, from where `load` left the run. Until this call, nothing in the folder is changed."""
        self._scratch, self._saved_at = scratch, time.monotonic()
        if self._ranks.is_main:
            inputs = InputsInUse(self._experiment, self._exporter.attachments().values())
            self._writer = RunWriter(self._folder, attempt_id, self._experiment.checkpoint.keep, inputs, heartbeat)
            self._writer.begin(self._loaded_step, self._loaded_best_model)

    def is_overdue(self) -> bool:
        """Returns whether `checkpoint.every_seconds` have passed, by the clock of the rank that writes."""
        return bool(self._writer) and time.monotonic() - self._saved_at >= self._experiment.checkpoint.every_seconds

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Saves a checkpoint. `progress` is the loop's own state, as JSON values."""
        tensors, layout = flatten_state(self._model, self._optimizer)
        pieces = self._strategy.pieces_to_save(tensors)
        if self._writer:
            self._writer.add_checkpoint(step, pieces, {"progress": progress, "optimizer": layout})
        self._saved_at = time.monotonic()

    def save_best_model(self, step: int, metrics: Mapping[str, float]) -> None:
        """Exports the current weights as the run's model."""
        model = self._strategy.model_to_export()
        if self._writer and model is not None:
            self._writer.wait_for_last_model()
            staging = Path(tempfile.mkdtemp(prefix="model-", dir=self._scratch))
            self._writer.add_best_model(staging, self._exporter.export(model, staging), step, metrics)

    def save_metrics(self, row: MetricRow) -> None:
        """Adds a row to the run's history. It is stored within seconds, and before the next checkpoint."""
        if self._writer:
            self._writer.add_row(row)

    def flush(self) -> None:
        """Waits until all that was saved is stored."""
        if self._writer:
            self._writer.flush()

    def check_model_is_stored(self) -> None:
        """Raises unless the folder holds the whole best model. Call `flush` first."""
        if self._writer:
            self._writer.check_model_is_stored()

    def close(self) -> None:
        if self._writer:
            self._writer.close()
