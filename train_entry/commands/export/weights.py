"""Writes the weights and the config of an export, without holding its model in memory."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
import transformers

from train_entry.checkpointing.restore import restore_weights
from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.deferred import deferring_weights, replace_tensors, values_of
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.threads import on_one_core
from train_entry.errors import PodtrainError
from train_entry.models.export.dtypes import DTYPES, Choice, choose_dtype, dtype_for_numbers, in_dtype, own_dtype
from train_entry.models.export.merging import Update, merge_adapter
from train_entry.models.export.row_blocks import reading_by_rows
from train_entry.models.sharded_export import tensors_to_save, write_weights
from train_entry.models.sources import ModelSource, loading, source_of
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.identity import is_same_value, model_identity
from train_entry.runs.weights.model_card import CARD, ModelCard
from train_entry.storage import Location
from train_entry.tasks.registry import task_of
from train_entry.tasks.transformer.task import TransformerTask


@dataclass(frozen=True)
class Written:
    """What the model card says of an export's weights."""

    choice: Choice
    base: ModelSource | None
    """The pretrained model, if there is one and it is at hand."""
    is_merged: bool


@on_one_core()  # the blocks are small, and on a busy machine more threads would mostly wait for each other
def write_plain_model(
    run: RunFolder, experiment: Experiment, saved: Path, step: int | None, dtype: str | None, folder: Path
) -> Written:
    """Writes the model in `saved` to `folder`, with any adapter merged. That has the weights of `step`, if given."""
    card, task = ModelCard.required(Location(str(saved / CARD))), task_of(experiment)
    assert isinstance(task, TransformerTask)
    task.context = Context(revisions=card.revisions, build=card.build)
    base: ModelSource | None
    # New layers draw random values before they get the trained ones, and the generator may be a notebook's.
    with torch.random.fork_rng(devices=[]), reading_by_rows():
        model = _load(task, saved)
        if adapter := task.loaded_adapter:
            if step is not None:
                _restore_adapter(model, run, step)
            base, updates = adapter.base.source, merge_adapter(model)
        else:
            base, updates = _updates_from_pretrained(model, task, run)
    if getattr(model.config, "problem_type", None) == "regression":
        dtype = dtype_for_numbers(dtype)
    choice = choose_dtype(dtype, own_dtype(base or ModelSource(str(saved))), updates)

    model.config.architectures = [type(model).__name__]
    for config in _configs_in(model.config):  # transformers loads each part in the type that its own config states
        config.dtype = DTYPES[choice.dtype]
    model.config.save_pretrained(folder)
    write_weights(model, in_dtype(model, tensors_to_save(model), DTYPES[choice.dtype]), folder)
    return Written(choice, base, is_merged=adapter is not None)


def _load(task: TransformerTask, saved: Path) -> Any:
    """Returns the model with its matrices deferred, an adapter's too, unless a user's own `load` has to build it."""
    if not task.load.__module__.startswith("train_entry."):
        return task.load(saved)
    with deferring_weights():
        return task.load_weights(ModelSource(str(saved), is_streamed=True))


def _restore_adapter(model: Any, run: RunFolder, step: int) -> None:
    """Gives the adapter the weights of a checkpoint, which also holds the model's buffers."""
    state = ModelState(model, has_frozen_base=True)
    replace_tensors(model, lambda tensor: tensor if state.is_base_weight(tensor) else values_of(tensor))
    restore_weights(run.checkpoints, step, state)


def _updates_from_pretrained(
    model: Any, task: TransformerTask, run: RunFolder
) -> tuple[ModelSource | None, list[Update]]:
    """Returns the pretrained model of a run without LoRA, and each weight's update, if that model is still there."""
    key, path, revisions = "model.pretrained", task.model_keys.pretrained, task.context.revisions
    record = run.record()
    if not (path and record):
        return None, []
    try:
        if not is_same_value(record.identity.get(key), model_identity(path, dict(revisions), key), path, key):
            return None, []
        source = replace(source_of(path, revisions, key), is_streamed=True)
        with loading(key, source.place):
            options = {"config": copy.deepcopy(model.config), "dtype": torch.float32, "ignore_mismatched_sizes": True}
            pretrained, report = source.load_model(type(model), **options)
    except PodtrainError:
        return None, []
    new = {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}
    before = {name: weight for name, weight in pretrained.named_parameters() if name not in new}
    after = {name: weight for name, weight in model.named_parameters() if name in before and weight.ndim}
    return source, [Update(before[name].detach(), weight.detach()) for name, weight in after.items()]


def _configs_in(config: Any) -> Iterator[Any]:
    yield config
    for value in vars(config).values():
        if isinstance(value, transformers.PreTrainedConfig):
            yield from _configs_in(value)
