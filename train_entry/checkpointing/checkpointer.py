"""Saves and loads checkpoints."""

import math
import time
from collections.abc import Callable, Mapping
from typing import Any

import torch

from train_entry.checkpointing.pieces import Pieces, pieces_to_store
from train_entry.checkpointing.restore import restore_newest
from train_entry.checkpointing.state import flatten_state, shard_ranges
from train_entry.checkpointing.tensor_file import Snapshot
from train_entry.checkpointing.writer import RunWriter, Uploader
from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import TrainingError
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import position_of
from train_entry.runs.weights.checkpoints import Manifest


class Checkpointer:
    """Saves and loads a model and its optimizer.

    Every rank makes the same calls, and those that hold the first copy of the model store it. Saving only copies the
    tensors, and a background thread uploads the copy.
    """

    def __init__(
        self, experiment: Experiment, optimizer: torch.optim.Optimizer, strategy: ParallelStrategy, uploader: Uploader
    ) -> None:
        self.optimizer = optimizer
        self.strategy = strategy
        self.saved_step, self.saved_at = 0, time.monotonic()
        self._experiment = experiment
        self._checkpoints = RunFolder(experiment.output).checkpoints
        self._uploader = uploader
        self._snapshot = Snapshot()
        self._last_checkpoint = (0, 0)
        """The group and the step of the last checkpoint that this rank saved."""
        self._incomplete_checkpoint = (0, 0)
        """Those of a checkpoint that some shard has not saved, since its group broke first."""

    def join(self) -> None:
        """Finds out whether the last group left a sharded checkpoint incomplete. This is a collective."""
        if self._uploader.queue is None:  # an upload of the last attempt may still read the old snapshot
            self._snapshot = Snapshot()
        if len(set(self.strategy.shards.all_gather_values(self._last_checkpoint))) > 1:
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
        manifest = restore_newest(checkpoints, self.optimizer, ranks, self.strategy, can_read)
        self.saved_step, self.saved_at = manifest.step if manifest else 0, time.monotonic()
        return manifest

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Copies the tensors, and queues their upload. `progress` is the loop's own state, as JSON values."""
        queue, writer, snapshot = self._uploader.queue, self._uploader.writer, self._snapshot
        tensors, layout = flatten_state(self.strategy.state, self.optimizer)
        ranges = shard_ranges(self.strategy.state, tensors, layout)
        self._last_checkpoint = self._uploader.group, step
        if queue and not (writer and writer.is_restart_pending):
            started = time.monotonic()
            queue.wait_for("checkpoint")  # whose snapshot is reused
            content = snapshot.take(pieces_to_store(tensors, ranges, is_first=writer is not None))
            shard, state = self.strategy.shards.rank, {"progress": progress, "optimizer": layout}
            pieces = self._pieces({name: each.shape for name, each in ranges.items()}) if ranges else None

            def store() -> None:
                if not snapshot.is_finite():
                    raise TrainingError(f"The weights are not finite after step {step}. Lower optimizer.lr.")
                if writer:
                    _store_and_commit(writer, step, content, state, pieces)
                else:
                    self._checkpoints.store_tensors(queue.attempt_id, step, shard, content)

            if writer:
                writer.metrics.queue_rows()
            queue.submit("checkpoint", store)
            queue.stats.checkpoint_stall_seconds = time.monotonic() - started
        self.saved_step, self.saved_at = step, time.monotonic()

    def _pieces(self, shapes: dict[str, list[int]]) -> Pieces:
        """Returns what rank 0 needs to wait for the other shards of the checkpoint that is being saved."""
        uploader, checkpoint = self._uploader, self._last_checkpoint

        def is_piece_lost() -> bool:
            # Where each node has a whole copy, a broken group need not have lost a process of the node that writes.
            return checkpoint == self._incomplete_checkpoint or (uploader.ranks.is_aborted and not uploader.hands_over)

        timeout = 2 * self._experiment.cluster_config.stall_seconds
        return Pieces(self.strategy.shards.world_size, shapes, timeout, is_piece_lost)


def _store_and_commit(
    writer: RunWriter, step: int, content: memoryview, state: dict[str, Any], pieces: Pieces | None
) -> None:
    """Stores rank 0's file and then the manifest. With `pieces`, it first waits for the other ranks' files."""
    attempt, checkpoints, started = writer.attempt_id, writer.folder.checkpoints, time.monotonic()
    writer.inputs.check_unchanged()
    writer.check_output_exists()
    file = checkpoints.store_tensors(attempt, step, 0 if pieces else None, content)
    manifest = Manifest(step=step, attempt=attempt, tensors=file, state=state, model=writer.stored_model)
    if pieces:
        if (others := pieces.wait_for_others(writer.folder, attempt, step)) is None:
            log.warning("The checkpoint of step %d is dropped, since a process was lost with its piece.", step)
            return
        manifest = manifest.replace(pieces=others, shapes=pieces.shapes)
    checkpoints.commit(manifest)
    stats = writer.queue.stats
    stats.checkpoint_step, stats.checkpoint_time = step, time.time()
    stats.saved_position = position_of(step, state["progress"]["validation_due"])
    stats.checkpoint_seconds = time.monotonic() - started
    writer.retention.after_checkpoint(step, writer.stored_model)
