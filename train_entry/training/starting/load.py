"""The first half of a start, which builds the model and encodes the data without a process group."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from train_entry.config.experiment import Experiment, cache_of
from train_entry.config.loop import Precision
from train_entry.context import Context
from train_entry.data.mixing.streams import map_sources
from train_entry.distributed.determinism import describe_platform
from train_entry.distributed.devices import choose_device, has_bf16, seed_generators
from train_entry.distributed.ranks import Ranks
from train_entry.models.adaptations import Adaptations
from train_entry.models.pipeline import adapt_model
from train_entry.models.sources import source_of
from train_entry.runs.starting.adapter_bases import INIT_FROM
from train_entry.tasks.base import Task
from train_entry.tasks.specs import Splits
from train_entry.training.starting.session import Session


@dataclass(frozen=True)
class Loaded:
    """A task with its model built and its data encoded, ready to `join` any group of ranks."""

    experiment: Experiment
    task: Task
    context: Context
    splits: Splits
    model: nn.Module
    train_data: Any
    val_data: Mapping[str, Any]
    """The validation data of each source, which is encoded by itself."""
    rebuild: Callable[[], nn.Module]
    """Returns another model with the same first weights."""


def load(experiment: Experiment, task: Task, splits: Splits, context: Context) -> Loaded:
    """Builds the model and encodes the data. `context` has a group of this process alone."""
    task.context = context

    def build() -> tuple[nn.Module, Adaptations]:
        seed_generators(context.device, experiment.seed, "weights", exact=experiment.train.exact)
        if experiment.train.init_from:
            origin = source_of(experiment.train.init_from, context.revisions, INIT_FROM)
            model = task.continue_from(origin.folder(weights=True), splits)
        else:
            task.setup(splits)
            model = task.build_model()
        return model, adapt_model(model, task, experiment, context)

    def rebuild() -> nn.Module:
        # Only some of a group's ranks may build again, so the task must not reach the others.
        ranks, context.ranks = context.ranks, Ranks()
        try:
            return build()[0]
        finally:
            context.ranks = ranks

    model, task.adaptations = build()
    train_data = task.encode(splits.train, training=True)
    val_data = {} if splits.val is None else map_sources(splits.val, lambda _, own: task.encode(own, training=False))
    return Loaded(experiment, task, context, splits, model, train_data, val_data, rebuild)


def context_for(experiment: Experiment, session: Session, precision: Precision | None = None) -> Context:
    """Returns the context that a process loads with. Without `precision`, it has the run's, or else its device's."""
    train = experiment.train
    device = choose_device(train.device, session.ranks.local_rank, session.planned_processes)
    devices = map(torch.device, train.device.values()) if isinstance(train.device, dict) else [device]
    precision = precision or session.record.build.precision_for(train.precision, all(map(has_bf16, devices)))
    return Context(
        device=device,
        precision=precision,
        exact_platform=f"{describe_platform(device)}, {train.thread_count} threads" if train.exact else None,
        cache_folder=cache_of(experiment),
        revisions=session.record.revisions,
        should_stop=session.should_stop,
        build=session.record.build.replace(precision=precision, trains_on_cpu=device.type == "cpu"),
        planned_place=(session.heartbeat.stats.rank, session.planned_processes),
        is_sharded={"none": 1, "node": session.node.world_size, "all": session.planned_processes}[train.shard] > 1,
    )
