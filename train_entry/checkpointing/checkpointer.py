"""The one way in which a run's state is saved, loaded, and handed to another process."""

import functools
import math
import shutil
import time
from collections.abc import Callable, Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch

from train_entry.checkpointing.best_copy import BestCopy, Export
from train_entry.checkpointing.export import ModelExporter
from train_entry.checkpointing.handover import broadcast_state
from train_entry.checkpointing.pieces import Pieces, PieceWriter, pieces_to_store
from train_entry.checkpointing.restore import restore_newest
from train_entry.checkpointing.state import cuts_in, flatten_state
from train_entry.checkpointing.writer import RunWriter
from train_entry.config.experiment import Experiment
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import InputError, PeerLost
from train_entry.models.sources import Base
from train_entry.runs.attempts import attempt_number
from train_entry.runs.folder import RunFolder
from train_entry.runs.history import Backlog, MetricRow
from train_entry.runs.starting.inputs import InputsInUse
from train_entry.runs.weights.best_model import NO_MODEL, StoredModel
from train_entry.supervision.reporting.stats import Heartbeat


class Checkpointer:
    """Saves and loads a model and its optimizer, with the best model and the metrics that go with them.

    Every rank makes the same calls, and those that hold the first copy of the model store it. Saving only copies the
    tensors, and a background thread uploads the copy.

    With `outlives_group`, the processes may form another group under another rank 0. So every rank keeps the metric
    rows that are not stored yet, and every node keeps the best model.
    """

    def __init__(
        self,
        experiment: Experiment,
        base: Base | None,
        optimizer: torch.optim.Optimizer,
        exporter: ModelExporter,
        strategy: ParallelStrategy,
        scratch: Path,
        outlives_group: bool,
    ) -> None:
        self.backlog = Backlog()
        self.writes_since_group = 0
        """The group in which this rank began to write, or 0 if it does not."""
        self._experiment = experiment
        self._folder = RunFolder(experiment.output)
        self._model = strategy.state
        self._base = base
        self._optimizer = optimizer
        self._exporter = exporter
        self._strategy = strategy
        self._outlives_group = outlives_group
        self._hands_over = outlives_group and strategy.survives_loss_of_peer
        self._ranks, self._group = Ranks(), 0
        self._loaded_best_model = NO_MODEL
        self._best = BestCopy(scratch)
        self._saved_step, self._saved_at = 0, time.monotonic()
        self._writer: RunWriter | None = None
        self._piece_writer: PieceWriter | None = None
        self._export_of_writer: Export | None = None
        self._is_from_peers = False
        self._last_queued = self._never_whole = (0, 0)
        """The group and the step of the last checkpoint, and of one that some rank of the copy has not queued."""

    def join(self, ranks: Ranks, group: int, attempt_id: str) -> None:
        """Takes its place in a group. A writer goes on only if this process leads under the same attempt."""
        self._ranks, self._group = ranks, group
        if self._writer and not (ranks.is_main and self._writer.attempt_id == attempt_id):
            self._writer.abandon()
            self._writer, self.writes_since_group = None, 0
        if self._piece_writer and not (self._strategy.replicas.is_main and self._piece_writer.attempt_id == attempt_id):
            self._piece_writer.queue.close(wait=False)
            self._piece_writer = None
        # A group may break when only some of a copy's ranks have come to a checkpoint.
        if len(set(self._strategy.shards.all_gather_values(self._last_queued))) > 1:
            self._never_whole = self._last_queued
        if self._base:  # its weights are not sent, so nothing else would show a difference
            record = self._base.record
            if len(set(ranks.all_gather_values(record.commit or record.content))) > 1:
                raise InputError(
                    f"The processes have loaded different versions of the base model, {record.name}. "
                    "Start again once it is the same on every node."
                )

    @property
    def is_writing(self) -> bool:
        return self._writer is not None

    @property
    def loaded_best_model(self) -> StoredModel:
        """The best model as of the checkpoint that was loaded."""
        return self._loaded_best_model

    @property
    def has_writer(self) -> bool:
        """Whether this rank stores the checkpoints, or a piece of each."""
        return bool(self._writer or self._piece_writer)

    @property
    def lacks_best_model(self) -> bool:
        """Whether the export of a new best model was cut off, so that no checkpoint may count on it."""
        return bool(self._writer and self._best.export and self._best.folder is None)

    def has_checkpoint_beyond(self, position: int) -> bool:
        """Returns whether a whole checkpoint is further than `position`. Tensors are read only if a manifest is."""
        checkpoints = self._folder.checkpoints.to_resume()
        manifest = checkpoints.newest()
        if (manifest.step if manifest else 0) < self._saved_step:  # it was lost with the last leader
            self._saved_at = -math.inf
        if manifest and manifest.position > position:
            manifest = checkpoints.newest_whole()
        return manifest is not None and manifest.position > position

    def load(self, knows_progress: Callable[[Mapping[str, Any]], bool]) -> dict[str, Any] | None:
        """Loads the newest whole checkpoint, and returns the `progress` that was saved with it. None if there is none.

        A checkpoint whose progress fails `knows_progress` is refused as that of a later release.
        """
        if self._writer and self._writer.has_history:  # which would get two rows for a step
            raise ConnectionError("the pods that had the whole state were lost while they handed it over")
        checkpoints = self._folder.checkpoints.to_resume()
        manifest = restore_newest(checkpoints, self._optimizer, self._ranks, self._strategy, knows_progress)
        self._best.replace(None, None)
        self._is_from_peers, self._saved_at = False, time.monotonic()
        if manifest is None:
            self._saved_step, self._loaded_best_model, self.backlog = 0, NO_MODEL, Backlog()
            return None
        self._saved_step, self._loaded_best_model = manifest.step, manifest.model
        self.backlog = Backlog(attempt_number(manifest.attempt), manifest.step)
        return dict(manifest.state["progress"])

    def hand_over(self, progress: dict[str, Any] | None, source: int, lacking: list[int]) -> dict[str, Any] | None:
        """Gives the `lacking` ranks all that the source's copy holds, and returns its `progress` on those.

        If a peer is lost meanwhile, this rank is left as it was.
        """
        ranks, shards = self._ranks, self._strategy.shards
        sent = ranks.broadcast_json(self.records(progress), source)
        is_lacking, export = ranks.rank in lacking, sent["export"] and Export(**sent["export"])
        self._is_from_peers = True
        folder = self._best.fetch(export, ranks)
        copy, replicas = source // shards.world_size, self._strategy.replicas
        state = broadcast_state(self._model, self._optimizer, replicas, copy, is_lacking) if lacking else None
        ranks.barrier()  # no rank may count on a node that has yet to receive the best model

        if state:
            state.apply(self._model, self._optimizer)
            self.adopt_records(sent)
        self._replace_best(export, folder)
        return sent["progress"] if state else None

    def export_best_if_missing(self) -> None:
        """No node has the best model's files only if its validation has just ended, and then these weights are it."""
        if self._best.export and self._strategy.shards.broadcast_json(self._best.folder is None):
            self._best.replace(self._best.export, self._export())

    def records(self, progress: dict[str, Any] | None) -> dict[str, Any]:
        """Returns all that a peer needs besides tensors and files, as JSON values."""
        return {
            "progress": progress,
            "backlog": asdict(self.backlog),
            "export": self._best.export and asdict(self._best.export),
            "model": self._loaded_best_model.model_dump(),
            "saved": [self._saved_step, time.monotonic() - self._saved_at],
        }

    def adopt_records(self, sent: dict[str, Any]) -> None:
        """Takes a peer's `records`."""
        self.backlog, self._loaded_best_model = Backlog(**sent["backlog"]), StoredModel(**sent["model"])
        self._saved_step, self._saved_at = sent["saved"][0], time.monotonic() - sent["saved"][1]
        if (export := sent["export"] and Export(**sent["export"])) != self._best.export:
            self._replace_best(export, None)

    def begin_attempt(self, attempt_id: str, heartbeat: Heartbeat) -> list[MetricRow]:
        """Has rank 0 write on from where the state stands. Returns the rows that were new to its writer.

        Until this call, nothing in the folder is changed.
        """
        if not self._ranks.is_main:
            if self._strategy.replicas.is_main and self._piece_writer is None:
                index, defers = self._strategy.shards.rank, self._outlives_group
                self._piece_writer = PieceWriter(self._folder, attempt_id, index, heartbeat, defers)
            return []
        if self._writer is None:
            inputs = InputsInUse(self._experiment, self._exporter.attachments().values())
            keep, defers = self._experiment.checkpoint.keep, self._outlives_group
            self._writer = RunWriter(self._folder, attempt_id, keep, inputs, heartbeat, defers, self._base)
            self.writes_since_group = self._group
            self._writer.begin(self.backlog, None if self._best.export else self._loaded_best_model)
            if not self._is_from_peers:  # a store that refuses us must not cost a step
                self._writer.flush()
            self._export_of_writer, missed = None, list(self.backlog.rows)
        else:
            missed = self._writer.add_missing_rows(self.backlog.rows)
        self._store_best_model()
        return missed

    def is_overdue(self) -> bool:
        """Returns whether `checkpoint.every_seconds` have passed, by the clock of the rank that writes."""
        return bool(self._writer) and time.monotonic() - self._saved_at >= self._experiment.checkpoint.every_seconds

    def save(self, step: int, progress: dict[str, Any]) -> None:
        """Saves a checkpoint. `progress` is the loop's own state, as JSON values."""
        tensors, layout = flatten_state(self._model, self._optimizer)
        cuts = cuts_in(self._model, tensors, layout)
        own = pieces_to_store(tensors, cuts, self._ranks.is_main)
        self._last_queued = self._group, step
        if self._writer:
            is_lost = functools.partial(self._has_lost_a_piece, self._last_queued)
            shapes = {name: cut.shape for name, cut in cuts.items()}
            timeout = 2 * self._experiment.cluster_config.stall_seconds
            pieces = Pieces(self._strategy.shards.world_size, shapes, timeout, is_lost) if cuts else None
            self._writer.add_checkpoint(step, own, {"progress": progress, "optimizer": layout}, pieces)
        elif self._piece_writer:
            self._piece_writer.add_checkpoint(step, own)
        self._saved_step, self._saved_at = step, time.monotonic()

    def save_best_model(self, step: int, metrics: Mapping[str, float]) -> None:
        """Exports the current weights as the run's model."""
        export = Export(step, self._group, dict(metrics))
        self._replace_best(export, None)  # first, so that one model at a time lies on the local disk
        self._best.replace(export, self._export())
        self._store_best_model()

    def save_metrics(self, row: MetricRow) -> None:
        """Adds a row to the run's history. It is stored within seconds, and before the next checkpoint."""
        if self._hands_over:
            self.backlog.rows.append(row)
        if self._writer:
            self._writer.add_row(row)
        elif self._piece_writer:
            self.check_writer()

    def stored_step(self) -> int:
        """Returns the step up to which this rank has stored the history, or 0 if it has stored none."""
        return self._writer.stored_step if self._writer else 0

    def check_writer(self) -> None:
        """Raises the error of an upload that has failed, without waiting for any."""
        if self._writer:
            self._writer.is_idle()
        if self._piece_writer:
            self._piece_writer.queue.is_idle()

    def flush(self) -> None:
        """Waits until all that was saved is stored."""
        if self._writer:
            self._writer.flush()
        if self._piece_writer:
            self._piece_writer.queue.wait_for_all()

    def check_model_is_stored(self) -> None:
        """Raises unless the folder holds the whole best model. Call `flush` first."""
        if self._writer:
            # An earlier leader may have woken up, and written over `model/`.
            self._writer.check_model_is_stored(reads_all=self._is_from_peers)

    def close(self) -> None:
        if self._writer:
            self._writer.close()
        if self._piece_writer:
            self._piece_writer.queue.close()

    def _has_lost_a_piece(self, checkpoint: tuple[int, int]) -> bool:
        """In a job of several pods, a broken group need not have lost a process of the pod that writes."""
        return checkpoint == self._never_whole or (self._ranks.is_aborted and not self._hands_over)

    def _replace_best(self, export: Export | None, folder: Path | None) -> None:
        if self._writer and (export, folder) != (self._best.export, self._best.folder):
            self._writer.wait_for_last_model()
        self._best.replace(export, folder)

    def _export(self) -> Path | None:
        """Writes the current weights to a new folder, on the ranks that keep one. The rest of their copy assists."""
        keeps_one = self._ranks.local_rank == 0 if self._hands_over else self._ranks.is_main
        if not (keeps_one or self._hands_over or self._strategy.replicas.is_main):
            return None
        folder = self._best.new_folder() if keeps_one else None
        try:
            with self._strategy.readable_weights():
                if folder:
                    self._exporter.export(self._model.model, folder)
        except PeerLost:
            if folder:
                shutil.rmtree(folder)
            raise
        return folder

    def _store_best_model(self) -> None:
        export, folder = self._best.export, self._best.folder
        if self._writer and export and folder and export != self._export_of_writer:
            self._export_of_writer = export
            self._writer.add_best_model(self._exporter.files_in(folder), export.step, export.metrics)
