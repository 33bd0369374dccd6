"""From a task to everything that the loop needs, resumed from the newest whole checkpoint."""

import contextlib
from dataclasses import dataclass, fields
from typing import Any, cast

from torch import Tensor, nn

from train_entry.config.experiment import cache_of
from train_entry.console import log
from train_entry.errors import InputError
from train_entry.models.sources import model_folder
from train_entry.runs.checkpoints import Manifest, written_by_later_release
from train_entry.runs.folder import RunFolder, RunRecord
from train_entry.runs.inputs import check_inputs_unchanged
from train_entry.runs.models import NO_MODEL, StoredModel
from train_entry.tasks.base import Examples, Splits, Task
from train_entry.training.compiling import compile_blocks
from train_entry.training.context import Context
from train_entry.training.devices import choose_device, seed_torch, spread
from train_entry.training.loader import Loader
from train_entry.training.plan import PLANNER_VERSION, BatchPlan, total_steps
from train_entry.training.progress import Progress
from train_entry.training.recorder import MainRecorder, Recorder
from train_entry.training.reporter import Reporter
from train_entry.training.schedules import LearningRate, warmup_steps
from train_entry.training.session import Session
from train_entry.training.snapshot import model_tensors, restore
from train_entry.training.update import Updater

_FIRST_LOSS_SCALE = 2.0**16


@dataclass(frozen=True)
class Run:
    train: Examples
    val: Examples | None
    loader: Loader
    updater: Updater
    learning_rate: LearningRate
    progress: Progress
    total_steps: int
    validate_every: int
    buffers: list[Tensor]
    """What the forward pass may change, such as running statistics."""
    recorder: Recorder
    reporter: Reporter

    def close(self) -> None:
        with contextlib.ExitStack() as parts:  # each is closed, even if another fails
            for part in (self.reporter, self.recorder, self.loader):
                parts.callback(part.close)


def prepare(task: Task, splits: Splits, session: Session) -> Run:
    experiment, ranks = task.experiment, session.ranks
    device = choose_device(experiment.train.device, ranks.local_rank, ranks.size)
    task.context = Context(
        ranks=ranks,
        device=device,
        precision=experiment.train.precision,
        cache=cache_of(experiment),
        revisions=session.revisions,
        should_stop=session.should_stop,
        first_version=ranks.on_main(lambda: RunRecord.required(experiment.output / "run.json").first_version),
    )

    model = _build_model(task, splits)
    tensors = model_tensors(model)
    ranks.copy_from_main(list(tensors.values()))

    train = task.encode(splits.train, training=True)
    val = None if splits.val is None else task.encode(splits.val, training=False)
    ranks.add([0])  # every process has read its inputs by the end of this collective
    ranks.on_main(lambda: check_inputs_unchanged(experiment, session.input_stamps))
    updater = Updater(task, model, task.used_rows(model, train))
    plan = BatchPlan(experiment.train, experiment.seed, len(train), task.lengths(train))
    steps = total_steps(experiment.train, plan.steps_per_epoch)

    progress, best_model = _resume(task, updater, steps)
    hidden_size = task.hidden_size(model) if experiment.schedule.type == "noam" else None
    if experiment.schedule.type == "noam" and hidden_size is None:
        raise InputError("schedule.type: noam scales by the model's width. Define hidden_size(model) in the task.")
    rate = LearningRate(experiment.schedule, experiment.optimizer.lr, progress.warmup_steps, steps, hidden_size)
    if progress.step == 0:
        task.check_data(splits)
        rate.check_warmup_fits()
    _summarise(task, splits, model, plan, progress, steps)

    recorder = MainRecorder(task, session, progress.step, best_model) if ranks.is_main else Recorder()
    reporter = Reporter(task, session, recorder, progress, plan.steps_per_epoch, splits.val or ())
    reporter.start(steps)
    return Run(
        train=train,
        val=val,
        loader=Loader(task, train, plan, progress.micro_batches),
        updater=updater,
        learning_rate=rate,
        progress=progress,
        total_steps=steps,
        validate_every=experiment.validation.every_steps or plan.steps_per_epoch,
        buffers=[tensor for tensor in tensors.values() if not isinstance(tensor, nn.Parameter)],
        recorder=recorder,
        reporter=reporter,
    )


def _build_model(task: Task, splits: Splits) -> nn.Module:
    train, device = task.experiment.train, task.context.device
    seed_torch(device, task.experiment.seed, "weights")
    if train.init_from:
        model = task.continue_from(model_folder(train.init_from), splits)
    else:
        task.setup(splits)
        model = task.build_model()
    if train.gradient_checkpointing:
        if not getattr(model, "supports_gradient_checkpointing", False):
            raise InputError(f"train.gradient_checkpointing: {type(model).__name__} does not support it.")
        # The re-entrant kind gives no gradients behind frozen embeddings.
        cast(Any, model).activation_checkpointing_enable({"use_reentrant": False})
    model.to(device)
    if isinstance(train.device, dict):
        spread(model, train.device, device)
    if train.compile:
        compile_blocks(model, device)
    return model


def _resume(task: Task, updater: Updater, steps: int) -> tuple[Progress, StoredModel]:
    experiment, ranks = task.experiment, task.context.ranks
    folder = RunFolder(experiment.output)
    # One process reads and verifies, so that the store serves each checkpoint once.
    found = folder.checkpoints.load() if ranks.is_main else None
    values = ranks.on_main(lambda: found and found.manifest.model_dump(mode="json"))
    if values is None:
        slices = ranks.on_main(lambda: folder.first_process_count(ranks.size))
        if experiment.placement.world_size > 1:
            slices = experiment.placement.world_size
        progress, model = Progress(slices, warmup_steps(experiment.schedule, steps)), NO_MODEL
        progress.loss_scale = _FIRST_LOSS_SCALE if experiment.train.precision == "fp16" else 1.0
    else:
        manifest = Manifest.model_validate(values)
        if not _is_readable(manifest.state):
            raise written_by_later_release(folder.checkpoints.at(manifest.step))
        progress, model = Progress(**manifest.state["progress"]), manifest.model
        tensors = ranks.bytes_from_main(found.tensors if found else b"")
        restore(updater.model, updater.optimizer, tensors, manifest.state["optimizer"])
        log.info("Resuming from step %d.", progress.step)

    if experiment.train.micro_batches:
        progress.micro_batches = experiment.train.micro_batches
    elif ranks.size > progress.micro_batches:
        log.info(
            "Notice: train.micro_batches rises from %d to %d, one for each process. "
            "The batches stay the same, but whatever is per slice, such as dropout, falls differently.",
            progress.micro_batches,
            ranks.size,
        )
        progress.micro_batches = ranks.size
    return progress, model


def _is_readable(state: dict[str, Any]) -> bool:
    """Whether this release knows all of a checkpoint's state. To resume without a part would change the run."""
    progress = state.get("progress", {})
    return (
        state.keys() == {"progress", "optimizer"}
        and progress.keys() <= {field.name for field in fields(Progress)}
        and progress.get("planner_version", PLANNER_VERSION) <= PLANNER_VERSION
    )


def _summarise(task: Task, splits: Splits, model: nn.Module, plan: BatchPlan, progress: Progress, steps: int) -> None:
    sizes = [(parameter.numel(), parameter.requires_grad) for parameter in model.parameters()]
    trainable, total = sum(size for size, trains in sizes if trains), sum(size for size, _ in sizes)
    context = task.context
    log.info("Data: %s training and %s validation examples.", f"{plan.count:,}", f"{len(splits.val or ()):,}")
    log.info("Model: %s trainable of %s parameters.", f"{trainable:,}", f"{total:,}")
    log.info(
        "Plan: %s steps, %s per epoch; micro-batches: %d; processes: %d (%s, %s).",
        f"{steps:,}",
        f"{plan.steps_per_epoch:,}",
        progress.micro_batches,
        context.ranks.size,
        context.device.type,
        context.precision,
    )
