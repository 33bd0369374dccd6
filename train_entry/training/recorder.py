"""Stores what the main process produces, in order and in the background."""

import math
import shutil
import tempfile
import time
from collections import deque
from collections.abc import Callable, Mapping
from concurrent.futures import Future, wait
from pathlib import Path

import torch
from torch import nn

from train_entry.errors import StorageError, TrainingError
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import HistoryWriter, Row
from train_entry.runs.inputs import InputsInUse
from train_entry.runs.models import StoredModel
from train_entry.storage import watching_failures
from train_entry.tasks.base import Task
from train_entry.training.model_folder import save_model_folder
from train_entry.training.progress import Progress
from train_entry.training.session import Session
from train_entry.training.snapshot import Snapshot
from train_entry.training.threads import background_pool

METRICS_EVERY_SECONDS = 5


class Recorder:
    """What the other processes have in its place: they store nothing."""

    def row(self, row: Row) -> None: ...

    def best_model(self, task: Task, model: nn.Module, step: int, metrics: Mapping[str, float]) -> None: ...

    def checkpoint(self, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress) -> None: ...

    def checkpoint_is_overdue(self) -> bool:
        return False

    def flush(self) -> None: ...

    def check_model_is_stored(self) -> None: ...

    def close(self) -> None: ...


class MainRecorder(Recorder):
    """One thread does all the writing, so a manifest follows the metrics and the model that it counts on."""

    def __init__(self, task: Task, session: Session, step: int, model: StoredModel) -> None:
        self._folder = RunFolder(task.experiment.output)
        self._keys = task.experiment.checkpoint
        self._session = session
        self._history = HistoryWriter(self._folder.metrics, session.attempt_id, step)
        self._model = model
        self._inputs = InputsInUse(task.experiment, task.attachments().values())
        self._snapshot = Snapshot()
        self._thread = background_pool(1, "podtrain-recorder")
        self._jobs: deque[Future[None]] = deque()
        self._last: dict[str, Future[None]] = {}
        self._failed = False
        self._rows: list[Row] = []
        self._rows_at = self._checkpoint_at = time.monotonic()
        self._checkpoint_models: list[StoredModel] | None = None
        self._folder.models.restore(session.attempt_id, model)
        self._history.store([])  # says that what earlier attempts did after `step` no longer counts

    def row(self, row: Row) -> None:
        self._rows.append(row)
        while self._jobs and self._jobs[0].done():
            self._jobs.popleft().result()
        if not self._jobs and time.monotonic() - self._rows_at > METRICS_EVERY_SECONDS:
            self._store_rows()

    def best_model(self, task: Task, model: nn.Module, step: int, metrics: Mapping[str, float]) -> None:
        self._wait_for("model")
        staging = Path(tempfile.mkdtemp(prefix="model-", dir=self._session.scratch))
        files = save_model_folder(task, model, staging)
        scores = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._submit("model", lambda: self._store_model(staging, files, step, scores))

    def checkpoint(self, model: nn.Module, optimizer: torch.optim.Optimizer, progress: Progress) -> None:
        started = time.monotonic()
        self._wait_for("checkpoint")  # it still reads the snapshot
        tensors, layout = self._snapshot.take(model, optimizer)
        state = {"progress": progress.to_dict(), "optimizer": layout}
        step = progress.step
        self._store_rows()
        self._submit("checkpoint", lambda: self._store_checkpoint(step, tensors, state))
        self._checkpoint_at = time.monotonic()
        self._session.vitals.checkpoint_stall_seconds = self._checkpoint_at - started

    def checkpoint_is_overdue(self) -> bool:
        return time.monotonic() - self._checkpoint_at >= self._keys.every_seconds

    def flush(self) -> None:
        self._store_rows()
        while self._jobs:
            self._await(self._jobs.popleft())

    def check_model_is_stored(self) -> None:
        """Mends `model/` if files were removed from it during the run, or raises if they are lost."""
        self._check_output_exists()
        self._folder.models.restore_missing(self._model)

    def close(self) -> None:
        self._thread.shutdown()

    def _wait_for(self, kind: str) -> None:
        if kind in self._last:
            self._await(self._last[kind])

    def _await(self, job: Future[None]) -> None:
        if not job.done():
            self._set_storing(True)
            wait([job])
            self._set_storing(False)
        job.result()

    def _set_storing(self, storing: bool) -> None:
        self._session.vitals.storing = storing
        self._session.publish()

    def _check_output_exists(self) -> None:
        if not (self._folder.root / "run.json").exists():
            raise StorageError(f"The output {self._folder.root} was removed during the run, so the run stops.")

    def _submit(self, kind: str, job: Callable[[], None]) -> None:
        def unless_failed() -> None:
            # A later checkpoint must not stand on metrics or a model that were never stored.
            if not self._failed:
                self._failed = True
                with watching_failures(self._count_failure):
                    job()
                self._failed = False

        self._last[kind] = self._thread.submit(unless_failed)
        self._jobs.append(self._last[kind])

    def _count_failure(self) -> None:
        self._session.vitals.checkpoint_failures += 1
        self._session.publish()

    def _store_rows(self) -> None:
        rows, self._rows, self._rows_at = self._rows, [], time.monotonic()
        if rows:
            self._submit("rows", lambda: self._history.store(rows))

    def _store_model(
        self, staging: Path, files: Mapping[str, Path], step: int, scores: dict[str, float | None]
    ) -> None:
        attempt, models = self._session.attempt_id, self._folder.models
        self._inputs.check_unchanged()
        model = StoredModel(step=step, metrics=scores, files=models.store(attempt, files, self._model))
        self._folder.attempts.check_current(attempt)
        models.publish(attempt, model, self._model, files)
        self._model = model
        shutil.rmtree(staging)
        if self._checkpoint_models is None:
            manifests = self._folder.checkpoints.committed().values()
            self._checkpoint_models = [manifest.model for manifest in manifests if manifest]
        models.prune(attempt, [model, *self._checkpoint_models])

    def _store_checkpoint(self, step: int, tensors: memoryview, state: dict[str, object]) -> None:
        if not self._snapshot.is_finite():
            raise TrainingError(f"The weights are not finite after step {step}. Lower optimizer.lr.")
        attempt, vitals, started = self._session.attempt_id, self._session.vitals, time.monotonic()
        self._inputs.check_unchanged()
        self._check_output_exists()
        self._folder.checkpoints.store(attempt, step, tensors, state, self._model)
        vitals.checkpoint_step, vitals.checkpoint_time = step, time.time()
        vitals.checkpoint_seconds = time.monotonic() - started
        self._checkpoint_models = self._folder.checkpoints.prune(attempt, step, self._keys.keep)
        self._folder.models.prune(attempt, [self._model, *self._checkpoint_models])
