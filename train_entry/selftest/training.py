"""Trains a self-test's experiments: alone, together through a stop and a resume, and for their speed."""

import contextlib
import gc
from collections.abc import Mapping
from typing import Any

import torch

from train_entry.config.experiment import Experiment
from train_entry.distributed.ranks import Ranks
from train_entry.errors import Stopped, TrainingError
from train_entry.selftest.comparison import REFERENCES, compare_with_one_process, precision_of
from train_entry.selftest.results import Result
from train_entry.selftest.workspace import STEPS, STOP_STEP, Size, Workspace
from train_entry.training.callbacks import Callback
from train_entry.training.trainer import Trainer

SPEED_SIZES = {
    "cpu": Size(longest_text=64),
    "cuda": Size(layers=12, width=1024, longest_text=500, texts_per_process=32),
}
_SPEED_STEPS = {"cpu": STEPS, "cuda": 20}
_WARM_UP_STEPS = 3


class _TrainerOf(Trainer):
    """A `Trainer` for the given ranks, whatever torch's default group is."""

    def __init__(self, ranks: Ranks, values: dict[str, Any], *callbacks: Callback) -> None:
        self._given_ranks = ranks
        super().__init__(values, callbacks=callbacks)

    def _join_ranks(self, experiment: Experiment) -> Ranks:
        return self._given_ranks


class _Steps(Callback):
    """Notes the steps, and asks to stop after `stop_step`."""

    def __init__(self, stop_step: int | None) -> None:
        self.seen: list[int] = []
        self._stop_step = stop_step

    def on_step(self, trainer: Trainer, step: int, losses: Mapping[str, float]) -> None:
        self.seen.append(step)
        if step == self._stop_step:
            trainer.request_stop()


class _Measured(Exception):
    """Ends a run without the checkpoint and the export, which a large model would take long to store."""


class _EndAfter(Callback):
    def __init__(self, step: int) -> None:
        self._step = step

    def on_step(self, trainer: Trainer, step: int, losses: Mapping[str, float]) -> None:
        if step == self._step:
            raise _Measured


def train_references(workspace: Workspace, ranks: Ranks, device: torch.device) -> Result:
    """Makes the runs on one process that the others are compared with. The ranks share them out."""
    for name in REFERENCES[ranks.rank :: ranks.world_size]:
        values = workspace.experiment(name, name, ranks.world_size)
        values["train"]["device"] = str(device)
        _TrainerOf(Ranks(), values).fit()
    ranks.barrier()
    precision = precision_of(workspace.run(REFERENCES[0]))
    return Result(detail=f"{len(REFERENCES)} runs to compare with, in {precision}", figures={"precision": precision})


def check_training(workspace: Workspace, training: str, ranks: Ranks) -> Result:
    """Trains on all ranks, of which the last asks to stop half way. A new model then resumes from the checkpoint."""
    values = workspace.experiment(training, training, ranks.world_size)
    steps = _Steps(STOP_STEP if ranks.rank == ranks.world_size - 1 else None)
    with contextlib.suppress(Stopped):
        _TrainerOf(ranks, values, steps).fit()
    before = list(steps.seen)
    ranks.barrier()  # after which the checkpoint is whole
    _TrainerOf(ranks, values, steps).fit()
    if before[-1] != STOP_STEP or steps.seen != list(range(1, STEPS + 1)):
        raise TrainingError(f"it made the steps {before} before the stop, and then {steps.seen[len(before) :]}")
    ranks.barrier()
    if not ranks.is_main:
        return Result()
    checkpoint = workspace.run(training).checkpoints.newest()
    if "sharded" in training and not (checkpoint and len(checkpoint.files) == ranks.world_size):
        return Result(result="failed", detail="its checkpoint does not have a piece from each process")
    return compare_with_one_process(workspace, training, training, ranks.world_size)


def measure_speed(workspace: Workspace, ranks: Ranks, device: torch.device) -> Result:
    """Returns the tokens a second of all ranks together, with the micro-batches that podtrain chooses."""
    size, steps = SPEED_SIZES[device.type], _SPEED_STEPS[device.type]
    ranks.run_on_main(lambda: workspace.write_inputs(ranks.world_size, size))
    speeds = {}
    for training in ("encoder", "decoder", "sharded decoder")[: 3 if ranks.world_size > 1 else 2]:
        values = workspace.experiment(f"speed, {training}", training, ranks.world_size, size)
        values["train"] |= {"max_steps": steps + 1, "micro_batches": None}
        with contextlib.suppress(_Measured):
            _TrainerOf(ranks, values, _EndAfter(steps)).fit()
        gc.collect()  # which frees the device for the next model
        if ranks.is_main:
            rows = workspace.run(f"speed, {training}").history()[_WARM_UP_STEPS:]
            speeds[training] = sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)
    listing = ", ".join(f"{training} {speed:,.0f}" for training, speed in speeds.items())
    figures = {f"{training.replace(' ', '_')}_tokens_per_second": speed for training, speed in speeds.items()}
    return Result(detail=f"tokens/s with {size.layers} layers of {size.width}: {listing}", figures=dict(figures))
