"""Writes a checkpoint's model.

It runs as a process of its own, so that its memory is free again before `fork` trains or `evaluate` loads the model.
"""

from pathlib import Path
from typing import Any

from train_entry.checkpointing.best_model import write_model
from train_entry.checkpointing.restore import restore_weights
from train_entry.commands.models import stored_experiment
from train_entry.commands.requests import serve_request
from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.model_state import ModelState
from train_entry.errors import InputError, listed
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.starting.identity import changed_keys, identify
from train_entry.runs.starting.pinning import with_stored_settings
from train_entry.storage import Location
from train_entry.tasks.registry import task_of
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


def _serve(values: dict[str, Any]) -> None:
    run, folder = RunFolder(Location(values["run"], values["endpoint"])), Path(values["folder"])
    overrides = {"checkpoint.model_dtype": "fp32"} | values["overrides"]  # a fork needs the weights unrounded
    write_step(run, stored_experiment(run.experiment_values(), run.root, overrides), values["step"], folder)


if __name__ == "__main__":
    serve_request(_serve)
