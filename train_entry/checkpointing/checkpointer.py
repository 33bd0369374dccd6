"""Saves and loads checkpoints."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from train_entry.checkpointing.restore import restore_newest
from train_entry.checkpointing.state import flatten_state, pieces_to_store, shard_ranges
from train_entry.checkpointing.tensor_file import Snapshot
from train_entry.checkpointing.writer import RunWriter, Uploader
from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import StorageError, TrainingError
from train_entry.runs.folder import RunFolder
from train_entry.runs.weights.checkpoints import Manifest
from train_entry.storage.records import StoredFile

_SECONDS_AFTER_LOSS = 10
"""How long the ranks that are left get to finish their uploads, once one is known to be lost."""


@dataclass(frozen=True)
class _Checkpoint:
    """One rank's copy of a checkpoint, as it waits for its upload."""

    group: int
    step: int
    content: memoryview
    state: dict[str, Any]
    shapes: dict[str, list[int]]
    """The whole shape of each sharded tensor. It is empty unless the model is sharded."""
    shards: int


class Checkpointer:
    """Saves and loads a model and its optimizer.

    Every rank makes the same calls, and those that hold the first copy of the model store it. Saving only copies the
    tensors, and a background thread uploads the copy.
    """

    def __init__(
        self, experiment: Experiment, optimizer: torch.optim.Optimizer, strategy: ParallelStrategy, uploader: Uploader
    ) -> None:
        self.saved_step, self.saved_at = 0, time.monotonic()
        self._experiment = experiment
        self._optimizer = optimizer
        self._strategy = strategy
        self._checkpoints = RunFolder(experiment.output).checkpoints
        self._uploader = uploader
        self._snapshot = Snapshot()
        self._last_checkpoint = (0, 0)
        """The group and the step of the last checkpoint that this rank saved."""
        self._incomplete_checkpoint = (0, 0)
        """The group and the step of a checkpoint that some shard has not saved, since its group broke first."""

    def join(self) -> None:
        """Finds out whether the last group left a sharded checkpoint incomplete. This is a collective."""
        if self._uploader.queue is None:  # an upload of the last attempt may still read the old snapshot
            self._snapshot = Snapshot()
        if len(set(self._strategy.shards.all_gather_values(self._last_checkpoint))) > 1:
            self._incomplete_checkpoint = self._last_checkpoint

    def is_overdue(self) -> bool:
        """Returns whether `checkpoint.every_seconds` have passed, by the clock of rank 0."""
        is_due = time.monotonic() - self.saved_at >= self._experiment.checkpoint.every_seconds
        return is_due and self._uploader.writer is not None

    def has_checkpoint_beyond(self, position: int) -> bool:
        """Returns whether a whole checkpoint is further than `position`. Tensors are read only if a manifest is."""
        checkpoints = self._checkpoints.to_resume()
        manifest = checkpoints.newest()
        if (manifest.step if manifest else 0) < self.saved_step:  # it was lost with the last leader
            self.saved_at = -math.inf
        if manifest and manifest.position > position:
            manifest = checkpoints.newest_whole()
        return manifest is not None and manifest.position > position

    def load(self, can_read: Callable[[Mapping[str, Any]], bool]) -> Manifest | None:
        """Loads the newest whole checkpoint, if there is one. One whose progress fails `can_read` is refused."""
        checkpoints, ranks = self._checkpoints.to_resume(), self._uploader.ranks
        manifest = restore_newest(checkpoints, self._optimizer, ranks, self._strategy, can_read)
        self.saved_step, self.saved_at = manifest.step if manifest else 0, time.monotonic()
        return manifest

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Copies the tensors, and queues their upload. `progress` is the loop's own state, as JSON values."""
        queue, writer, snapshot = self._uploader.queue, self._uploader.writer, self._snapshot
        tensors, layout = flatten_state(self._strategy.state, self._optimizer)
        ranges = shard_ranges(self._strategy.state, tensors, layout)
        self._last_checkpoint = self._uploader.group, step
        if queue and not (writer and writer.is_restart_pending):
            started = time.monotonic()
            queue.wait_for("checkpoint")  # whose snapshot is reused
            content = snapshot.take(pieces_to_store(tensors, ranges, is_first=writer is not None))
            shard, shards = self._strategy.shards.rank, self._strategy.shards.world_size
            state = {"progress": progress, "optimizer": layout}
            shapes = {name: each.shape for name, each in ranges.items()}
            checkpoint = _Checkpoint(self._uploader.group, step, content, state, shapes, shards)

            def store() -> None:
                if not snapshot.is_finite():
                    raise TrainingError(f"The weights are not finite after step {step}. Lower optimizer.lr.")
                if writer:
                    self._store_and_commit(writer, checkpoint)
                else:
                    self._checkpoints.store_tensors(queue.attempt_id, step, shard, content)

            if writer:
                writer.metrics.queue_rows()
            queue.submit("checkpoint", store)
            queue.stats.checkpoint_stall_seconds = time.monotonic() - started
        self.saved_step, self.saved_at = step, time.monotonic()

    def _store_and_commit(self, writer: RunWriter, checkpoint: _Checkpoint) -> None:
        """Stores rank 0's file, waits for those of any other shards, and then stores the manifest."""
        attempt, step, started = writer.attempt_id, checkpoint.step, time.monotonic()
        writer.inputs.check_unchanged()
        writer.check_output_exists()
        file = self._checkpoints.store_tensors(attempt, step, 0 if checkpoint.shapes else None, checkpoint.content)
        pieces = self._wait_for_pieces(attempt, checkpoint) if checkpoint.shapes else []
        if pieces is None:
            log.warning("The checkpoint of step %d is dropped, since a process was lost with its piece.", step)
            return
        manifest = Manifest(step=step, attempt=attempt, tensors=file, state=checkpoint.state, model=writer.stored_model)
        self._checkpoints.commit(manifest.replace(pieces=pieces, shapes=checkpoint.shapes))
        stats = writer.queue.stats
        stats.checkpoint_step, stats.checkpoint_time = step, time.time()
        stats.saved_position = manifest.position
        stats.checkpoint_seconds = time.monotonic() - started
        writer.retention.after_checkpoint(step, writer.stored_model)

    def _wait_for_pieces(self, attempt_id: str, checkpoint: _Checkpoint) -> list[StoredFile] | None:
        """Returns the other shards' files once all are stored, or None if a rank was lost with its own."""
        found: dict[int, StoredFile] = {}
        started = last_healthy = time.monotonic()
        while True:
            found |= self._checkpoints.receipts(attempt_id, checkpoint.step, found.keys())
            if len(found) >= checkpoint.shards - 1:
                return [found[index] for index in sorted(found)]
            now = time.monotonic()
            if not self._is_piece_lost(checkpoint):
                last_healthy = now
            if now - last_healthy > _SECONDS_AFTER_LOSS:
                return None
            if now - started > 2 * self._experiment.cluster_config.stall_seconds:
                raise StorageError(
                    f"Only {len(found) + 1} of the {checkpoint.shards} pieces of "
                    f"{self._checkpoints.at(checkpoint.step)} have appeared. "
                    "With train.shard, every process must write to one and the same output."
                )
            self._checkpoints.attempts.check_current(attempt_id)
            time.sleep(min(1.0, 0.02 + (now - started) / 10))

    def _is_piece_lost(self, checkpoint: _Checkpoint) -> bool:
        # Where each node has a whole copy, a broken group need not have lost a process of the node that writes.
        is_copy_lost = self._uploader.ranks.is_aborted and not self._uploader.hands_over
        return is_copy_lost or (checkpoint.group, checkpoint.step) == self._incomplete_checkpoint
