"""Exports the best model so far to the local disk, and uploads it from there."""

import contextlib
import errno
import math
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

import safetensors
from torch import nn

from train_entry.checkpointing.writer import RunWriter, Uploader
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import PeerLost, StorageError, first_line
from train_entry.runs.weights.best_model import NO_MODEL, StoredModel
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage.scratch import give_usual_mode
from train_entry.tasks.base import Task
from train_entry.tasks.capabilities import StreamsWeights

_NOT_ON_THE_CARD = ("output", "cluster", "storage", "logging", "checkpoint", "sweep")


@dataclass(frozen=True)
class Export:
    """A best model that was exported since the last checkpoint was loaded."""

    step: int
    group: int
    """The group that validated it. After a split, two branches may each have a best model at one step."""
    metrics: dict[str, float] = field(compare=False)  # a NaN would make an export differ from its own copy


class BestModel:
    """The run's best model. Every rank makes the same calls, and rank 0 uploads the files.

    Where another node may take over, the first rank of each node keeps the files too.
    """

    def __init__(self, task: Task, strategy: ParallelStrategy, uploader: Uploader, scratch: Path) -> None:
        self.loaded = NO_MODEL
        """The best model as of the checkpoint that was loaded."""
        self.export: Export | None = None
        """The best model since then, if there is one."""
        self.folder: Path | None = None
        """The local folder with the files of `export`, on a rank that keeps them."""
        self.is_from_peers = False
        """Whether the state was handed over, so that an earlier leader may still be alive."""
        self._task = task
        self._strategy = strategy
        self._uploader = uploader
        self._scratch = scratch
        self._last_upload: tuple[RunWriter, Export] | None = None

    @property
    def lacks_files(self) -> bool:
        """Whether rank 0's export was interrupted, so that no checkpoint may refer to it."""
        return bool(self._uploader.writer and self.export and self.folder is None)

    def save(self, step: int, metrics: Mapping[str, float]) -> None:
        """Exports the current weights as the run's model, and queues their upload."""
        self.replace(Export(step, self._uploader.group, dict(metrics)), None)  # first, to free the local disk
        self.folder = self._export_weights()
        self.upload()

    def export_if_missing(self) -> None:
        """Repeats an interrupted export. No step has followed it, so the current weights are the best model."""
        if self.export and self._strategy.shards.broadcast_json(self.folder is None):
            self.replace(self.export, self._export_weights())

    def replace(self, export: Export | None, folder: Path | None) -> None:
        """Takes another export. The last one's files are removed, once they are uploaded."""
        if (writer := self._uploader.writer) and (export, folder) != (self.export, self.folder):
            writer.queue.wait_for("model")
        if self.folder and self.folder != folder:
            shutil.rmtree(self.folder)
        self.export, self.folder = export, folder

    def new_folder(self) -> Path:
        return Path(tempfile.mkdtemp(prefix="model-", dir=self._scratch))

    def upload(self) -> None:
        """Queues the upload of the export on rank 0, unless this attempt has done so."""
        writer, export = self._uploader.writer, self.export
        if writer and export and self.folder and (writer, export) != self._last_upload:
            self._last_upload = writer, export
            paths = sorted(filter(Path.is_file, self.folder.rglob("*")))
            files = {path.relative_to(self.folder).as_posix(): path for path in paths} | dict(self._task.attachments())
            writer.before_result()
            writer.queue.submit("model", lambda: _store(writer, export, files))

    def check_is_stored(self) -> None:
        """Repairs `model/` if files were removed from it during the run, or raises if they are lost."""
        if writer := self._uploader.writer:
            writer.before_result()  # a fork or a restart may have had no step left to train
            self._uploader.flush()
            writer.check_output_exists()
            if self.is_from_peers:  # an earlier leader may have woken up, and written over `model/`
                writer.folder.models.repair(writer.stored_model)
            else:
                writer.folder.models.restore_missing(writer.stored_model)

    def _export_weights(self) -> Path | None:
        """Writes the current weights to a new folder, on the ranks that keep one. The other shards send theirs."""
        ranks, hands_over = self._uploader.ranks, self._uploader.hands_over
        if not (hands_over or self._strategy.replicas.is_main):
            return None
        keeps_files = ranks.local_rank == 0 if hands_over else ranks.is_main
        folder = self.new_folder() if keeps_files else None
        try:
            with self._task.adaptations.readable_weights():
                if folder:
                    write_model(self._task, self._strategy.state.model, folder)
        except PeerLost:
            if folder:
                shutil.rmtree(folder)
            raise
        return folder


def write_model(task: Task, model: nn.Module, folder: Path) -> None:
    """Saves the model to an empty folder through its task, with the card that makes it usable away from its run."""
    sections = {key: value for key, value in task.experiment.to_dict().items() if key not in _NOT_ON_THE_CARD}
    context = task.context
    card = ModelCard(
        experiment=sections,
        revisions=dict(context.revisions),
        build=context.build,
        token_budget=context.token_budget,
        fast_path=task.adaptations.fast_path.is_on,
    )
    # Any other task's `save` may need all the weights at once, as ordinary tensors.
    streams_weights = isinstance(task, StreamsWeights) and task.save.__module__.startswith("train_entry.")
    sharding = None if streams_weights else task.adaptations.sharding
    try:
        with sharding.gathered_on_cpu() if sharding else contextlib.nullcontext(), _saving_on_any_rank(model):
            task.save(model, folder)
        (folder / CARD).write_text(card.model_dump_json(indent=1), encoding="utf-8")
        give_usual_mode(folder, like=folder / CARD)
    except (OSError, safetensors.SafetensorError) as error:
        if getattr(error, "errno", None) != errno.ENOSPC and "No space" not in str(error):
            raise
        raise StorageError(f"Cannot write the model to {folder}: the disk is full ({first_line(error)}).") from error


@contextlib.contextmanager
def _saving_on_any_rank(model: nn.Module) -> Iterator[None]:
    """Has `save_pretrained` write here. It skips the weights on all ranks but 0, though each node keeps a copy."""
    models = [each for each in model.modules() if hasattr(each, "should_save_on_this_rank")]
    for each in models:
        vars(each)["should_save_on_this_rank"] = lambda is_main_process: is_main_process
    try:
        yield
    finally:
        for each in models:
            del vars(each)["should_save_on_this_rank"]


def _store(writer: RunWriter, export: Export, files: Mapping[str, Path]) -> None:
    """Stores the files under `best/`, and then makes them the run's `model/`."""
    attempt, models, previous = writer.attempt_id, writer.folder.models, writer.stored_model
    writer.inputs.check_unchanged()
    # The last leader may have stored these very files, and died before `model/` had them all.
    reusable = previous if previous.files else models.current()
    scores = {name: value if math.isfinite(value) else None for name, value in export.metrics.items()}
    model = StoredModel(step=export.step, metrics=scores, files=models.store(attempt, files, reusable))
    writer.folder.attempts.check_current(attempt)
    models.publish(attempt, model, previous, files)
    writer.stored_model = model
    writer.retention.after_best_model(model)
