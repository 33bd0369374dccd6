"""Writes a checkpoint's model, or merges an adapter into its base.

It runs as a process of its own, so that its memory is free again before `fork` trains or `evaluate` loads the model.
"""

import shutil
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from train_entry.checkpointing.best_model import write_model
from train_entry.checkpointing.restore import restore_weights
from train_entry.commands.models import stored_experiment
from train_entry.commands.requests import serve_request
from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.model_state import ModelState
from train_entry.errors import InputError, StorageError, first_line, listed
from train_entry.models.export.merging import save_merged
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.starting.identity import changed_keys, identify
from train_entry.runs.starting.pinning import with_stored_settings
from train_entry.runs.weights.base_model import ADAPTER_FILES, BASE_RECORD
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage import Location
from train_entry.storage.scratch import scratch_folder
from train_entry.tasks.registry import task_of
from train_entry.tasks.transformer.task import TransformerTask
from train_entry.training.progress import LoopState
from train_entry.training.starting.load import load


def write_step(run: RunFolder, experiment: Experiment, step: int, folder: Path) -> None:
    """Builds the model as training did, gives it the weights of a checkpoint, and saves it as it would a best one."""
    record = RunRecord.required(run.root / "run.json")
    experiment = with_stored_settings(experiment, record.revisions, record.build)
    changed = changed_keys(record, identify(experiment, record.revisions))
    if inputs := [key for key in changed if isinstance(record.identity.get(key), dict)]:
        raise InputError(f"--step: a checkpoint needs the run's inputs as they were, and {listed(inputs)} has changed.")
    task = task_of(experiment)
    context = Context(revisions=record.revisions, build=record.build)
    on_one_cpu = experiment.train.model_copy(update={"device": "cpu", "compile": False})
    model = load(experiment.model_copy(update={"train": on_one_cpu}), task, task.splits(), context).model
    weights = ModelState(model, has_frozen_base=task.adaptations.adapter is not None)
    progress = LoopState.from_stored(restore_weights(run.checkpoints, step, weights).state["progress"]).progress
    task.adaptations.fast_path.is_on = progress.fast_path
    context.token_budget = progress.token_budget or context.token_budget
    write_model(task, model, folder)
    for name, file in task.attachments().items():
        Location(str(folder / name)).copy_from(Location(str(file)))


def write_merged(experiment: Experiment, adapter_folder: Path, folder: Path) -> None:
    """Writes an adapter and its base, as a plain model, to an empty folder."""
    card, task = ModelCard.required(Location(str(adapter_folder / CARD))), task_of(experiment)
    task.context = Context(revisions=card.revisions, build=card.build)
    task.load(adapter_folder)
    assert isinstance(task, TransformerTask) and task.loaded_adapter
    try:
        save_merged(task.loaded_adapter, folder)
        shutil.copytree(adapter_folder, folder, ignore=shutil.ignore_patterns(*ADAPTER_FILES), dirs_exist_ok=True)
    except (OSError, SafetensorError) as error:
        raise StorageError(f"Cannot write the merged model: {first_line(error)}.") from error


def _serve(values: dict[str, Any]) -> None:
    run, folder = RunFolder(Location(values["run"], values["endpoint"])), Path(values["folder"])
    overrides = {"checkpoint.model_dtype": "fp32"} | values["overrides"]  # a fork needs the weights unrounded
    experiment = stored_experiment(run.experiment_values(), run.root, overrides)
    with scratch_folder() as scratch:
        merges = values["merge"] and getattr(experiment.model, "lora", None)
        if values["step"] is None:
            run.models.fetch(Location(str(scratch)))
        else:
            write_step(run, experiment, values["step"], scratch if merges else folder)
        if (scratch / BASE_RECORD).exists():
            write_merged(experiment, scratch, folder)


if __name__ == "__main__":
    serve_request(_serve)
