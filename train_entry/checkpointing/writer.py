"""Writes a run's metrics, best model and checkpoints to its folder, in the background."""

import math
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from train_entry.checkpointing.background import BackgroundQueue
from train_entry.checkpointing.pieces import Pieces, check_is_finite
from train_entry.checkpointing.tensor_file import Snapshot
from train_entry.console import log
from train_entry.errors import StorageError
from train_entry.models.sources import Base
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import position_of
from train_entry.runs.history import Backlog, HistoryWriter, MetricRow
from train_entry.runs.starting.inputs import InputsInUse
from train_entry.runs.starting.restarts import carry_out_restart
from train_entry.runs.weights.best_model import NO_MODEL, StoredModel
from train_entry.runs.weights.checkpoints import ShardedManifest
from train_entry.runs.weights.retention import Retention
from train_entry.storage import Location
from train_entry.supervision.reporting.stats import Heartbeat

METRICS_EVERY_SECONDS = 5


class RunWriter:
    """Stores all through one queue, so that a manifest follows the metrics and the model that it counts on."""

    def __init__(
        self,
        folder: RunFolder,
        attempt_id: str,
        keep: int,
        inputs: InputsInUse,
        heartbeat: Heartbeat,
        defers_takeover: bool,
        base: Base | None,
    ) -> None:
        """`base` is the frozen model under an adapter, of which the folder keeps one copy unless it is on the hub."""
        self._base = base if base and base.record.content else None
        self._has_result = False
        self._restart: Callable[[], None] | None = None
        """Under a pending restart, the job that removes the earlier results. Nothing is stored before it."""
        self.attempt_id = attempt_id
        self.stored_step = 0
        """The last step whose row is stored."""
        self._folder = folder
        self._retention = Retention(folder, attempt_id, keep)
        self._inputs = inputs
        self._stats = heartbeat.stats
        self._queue = BackgroundQueue(heartbeat, lambda: folder.attempts.check_current(attempt_id), defers_takeover)
        self._snapshot = Snapshot()
        self._rows: list[MetricRow] = []
        self._rows_stored_at = time.monotonic()

    def begin(self, backlog: Backlog, best_model: StoredModel | None) -> None:
        """Takes the folder back to where the attempt starts. What earlier attempts did after that no longer counts.

        Under a pending restart, that waits for the first result. `best_model` is None if its files follow through
        `add_best_model`.
        """
        self._best_model = best_model or NO_MODEL
        self._history = HistoryWriter(self._folder.metrics, self.attempt_id, backlog.after)
        rows, parent = list(backlog.rows), backlog.parent
        self._last_row = _order_of(rows[-1]) if rows else (backlog.after, "train")

        def restore() -> None:
            if best_model:
                self._folder.models.restore(self.attempt_id, best_model)
            self._history.record_parent(parent)
            self._history.store(rows)

        def restart() -> None:
            base_model = self._base.record.copy_in(self._folder.root) if self._base else None
            carry_out_restart(self._folder, self.attempt_id, base_model)
            restore()

        if self._folder.attempts.pending_restart():
            self._restart = restart
        else:
            self._queue.submit("begin", restore)
        if rows:  # the last leader was lost after the first step
            self._before_first_result()

    @property
    def has_history(self) -> bool:
        """Whether the run has made a step. A group may be ended, to take in a newcomer, before its first."""
        return self._last_row > (0, "train")

    def add_missing_rows(self, rows: list[MetricRow]) -> list[MetricRow]:
        """Adds those of `rows` that come after the last that was added, and returns them."""
        missing = [row for row in rows if _order_of(row) > self._last_row]
        for row in missing:
            self.add_row(row)
        return missing

    def add_row(self, row: MetricRow) -> None:
        self._before_first_result()
        self._rows.append(row)
        self._last_row = _order_of(row)
        if self._queue.is_idle() and time.monotonic() - self._rows_stored_at > METRICS_EVERY_SECONDS:
            self._queue_rows()

    def wait_for_last_model(self) -> None:
        """Waits until the last model is stored, so that only one at a time lies on the local disk."""
        self._queue.wait_for("model")

    def add_best_model(self, files: Mapping[str, Path], step: int, metrics: Mapping[str, float]) -> None:
        """Queues the model's files, which must stay until `wait_for_last_model` returns."""
        self._before_first_result()
        scores = {name: value if math.isfinite(value) else None for name, value in metrics.items()}
        self._queue.submit("model", lambda: self._store_model(files, step, scores))

    def add_checkpoint(
        self, step: int, tensors: Mapping[str, Tensor], state: dict[str, Any], pieces: Pieces | None
    ) -> None:
        """Copies the tensors, and queues the copy. It waits for the last checkpoint, whose memory it reuses.

        With `pieces`, the checkpoint is committed only once the other ranks have stored theirs.
        """
        if self._restart:  # nothing has been trained
            return
        started = time.monotonic()
        self._queue.wait_for("checkpoint")
        content = self._snapshot.take(tensors)
        self._queue_rows()
        self._queue.submit("checkpoint", lambda: self._store_checkpoint(step, content, state, pieces))
        self._stats.checkpoint_stall_seconds = time.monotonic() - started

    def flush(self) -> None:
        """Waits until all is stored."""
        self._queue_rows()
        self._queue.wait_for_all()

    def is_idle(self) -> bool:
        return self._queue.is_idle()

    def check_model_is_stored(self, reads_all: bool = False) -> None:
        """Mends `model/` if files were removed from it during the run, or raises if they are lost."""
        self._before_first_result()  # a fork or a restart may have had no step left to train
        self.flush()
        self._check_output_exists()
        (self._folder.models.repair if reads_all else self._folder.models.restore_missing)(self._best_model)

    def close(self) -> None:
        self._queue.close()

    def abandon(self) -> None:
        """Drops what is still queued, as another attempt has the run."""
        self._queue.close(wait=False)

    def _before_first_result(self) -> None:
        """Does what has waited until the start was known to work. Only the first call does anything."""
        if self._has_result:
            return
        self._has_result = True
        if self._restart:
            self._queue.submit("begin", self._restart)
            self._queue.wait_for("begin")  # the trackers read the new run.json next
            self._restart = None
        self._queue.submit("fork", self._folder.confirm_fork)
        if (base := self._base) and not base.record.is_uploaded_to(self._folder.root):
            self._queue.submit("base", lambda: self._store_base(base))

    def _store_base(self, base: Base) -> None:
        self._folder.attempts.check_current(self.attempt_id)
        base.record.store(Location(base.source.name), self._folder.root)
        self._folder.remove_base_models(but=base.record.copy_in(self._folder.root))

    def _queue_rows(self) -> None:
        rows, self._rows, self._rows_stored_at = self._rows, [], time.monotonic()
        if rows:
            self._queue.submit("rows", lambda: self._store_rows(rows))

    def _store_rows(self, rows: list[MetricRow]) -> None:
        self._history.store(rows)
        self.stored_step = rows[-1]["step"]

    def _store_model(self, files: Mapping[str, Path], step: int, scores: dict[str, Any]) -> None:
        attempt, models = self.attempt_id, self._folder.models
        self._inputs.check_unchanged()
        # The last leader may have stored these very files, and died before `model/` had them all.
        reusable = self._best_model if self._best_model.files else models.current()
        model = StoredModel(step=step, metrics=scores, files=models.store(attempt, files, reusable))
        self._folder.attempts.check_current(attempt)
        models.publish(attempt, model, self._best_model, files)
        self._best_model = model
        self._retention.after_best_model(model)

    def _store_checkpoint(self, step: int, content: memoryview, state: dict[str, Any], pieces: Pieces | None) -> None:
        check_is_finite(self._snapshot, step)
        attempt, checkpoints, started = self.attempt_id, self._folder.checkpoints, time.monotonic()
        self._inputs.check_unchanged()
        self._check_output_exists()
        if pieces:
            first = checkpoints.store_piece(attempt, step, 0, content)
            if (others := pieces.wait_for_others(self._folder, attempt, step)) is None:
                log.warning("The checkpoint of step %d is dropped, since a process was lost with its piece.", step)
                return
            files: dict[str, Any] = {"tensors": first, "pieces": others, "shapes": pieces.shapes}
            checkpoints.commit(
                ShardedManifest(step=step, attempt=attempt, state=state, model=self._best_model, **files)
            )
        else:
            checkpoints.store(attempt, step, content, state, self._best_model)
        self._stats.checkpoint_step, self._stats.checkpoint_time = step, time.time()
        self._stats.saved_position = position_of(step, state["progress"]["validation_due"])
        self._stats.checkpoint_seconds = time.monotonic() - started
        self._retention.after_checkpoint(step, self._best_model)

    def _check_output_exists(self) -> None:
        if not (self._folder.root / "run.json").exists():
            raise StorageError(f"The output {self._folder.root} was removed during the run, so the run stops.")


def _order_of(row: MetricRow) -> tuple[int, str]:
    return row["step"], row["split"]
