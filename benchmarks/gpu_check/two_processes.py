"""Trains with two processes that share the one GPU over gloo, stops and resumes them, and compares with one process."""

import hashlib
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from benchmarks.gpu_check.device import announce_device
from benchmarks.gpu_check.experiments import TINY, compare_runs, write_experiment
from train_entry import Experiment, Trainer, load_experiment
from train_entry.distributed.ranks import Ranks

# On a GPU, bf16 goes through FlashAttention, whose backward pass adds in no fixed order.
TOLERANCES = {"fp32": 1e-3, "bf16": 3e-2}


def main(folder: Path) -> None:
    sys.exit(compare_with_one_process(folder, announce_device(), _train_together, "two"))


def compare_with_one_process(folder: Path, device: str, train: Callable[[Path], None], name: str) -> int | None:
    """Runs `train` on the experiment's file in two processes, and compares its runs of that `name` with those of one.

    Returns the exit code of the second process.
    """
    file = write_experiment(folder, TINY, device)
    # A process that has used CUDA cannot be forked.
    peer = multiprocessing.get_context("spawn").Process(target=_train_in_group, args=(train, 1, file), daemon=True)
    peer.start()
    for precision in TOLERANCES:
        Trainer(experiment_in(file, precision, "one")).fit()
    _train_in_group(train, 0, file)
    peer.join()
    for precision, tolerance in TOLERANCES.items():
        print(f"Two processes, stopped and resumed, against one process in {precision}:")
        compare_runs(folder / f"{name}-{precision}", folder / f"one-{precision}", tolerance)
    return peer.exitcode


def _train_in_group(train: Callable[[Path], None], rank: int, file: Path) -> None:
    # podtrain uses a group that exists already, and takes each process's GPU from LOCAL_RANK.
    os.environ["LOCAL_RANK"] = "0"
    store = f"file://{file.parent}/store"
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2, timeout=timedelta(seconds=100))
    train(file)
    dist.destroy_process_group()


def _train_together(file: Path) -> None:
    for precision in TOLERANCES:
        experiment = experiment_in(file, precision, "two")
        with Trainer(experiment) as stopped:
            assert stopped.step().step == TINY.steps // 2
        trainer = Trainer(experiment)
        trainer.fit()
        assert {weight.device.type for weight in trainer.model.parameters()} == {experiment.train.device}
        digests = Ranks.from_environment(100).all_gather_values(_digest(trainer.model))
        assert digests[0] == digests[1], f"The two processes end with different weights in {precision}."


def experiment_in(file: Path, precision: str, name: str, changes: dict[str, Any] | None = None) -> Experiment:
    keys = {"train.precision": precision, "train.micro_batches": 2, "validation.every_steps": TINY.steps // 2}
    return load_experiment(file, keys | (changes or {}) | {"output": file.with_name(f"{name}-{precision}")})


def _digest(model: torch.nn.Module) -> str:
    weights = torch.nn.utils.parameters_to_vector(model.parameters())
    return hashlib.sha256(weights.detach().cpu().numpy().tobytes()).hexdigest()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
