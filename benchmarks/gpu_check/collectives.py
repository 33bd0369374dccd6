"""Runs podtrain's collectives over NCCL in a group of one, alone and in a training run. On CPU it uses gloo.

NCCL refuses two processes on one GPU. A group of one still creates the communicator and passes every call through
NCCL's streams and watchdog, but no data travels between GPUs.
"""

import copy
import functools
import os
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from benchmarks.gpu_check.device import announce_device
from benchmarks.gpu_check.experiments import TINY, compare_runs, write_experiment
from train_entry import Trainer, load_experiment
from train_entry.distributed.ranks import Ranks


class GroupOfOne(Ranks):
    """One process that makes the collective calls on tensors which `Ranks` skips when it is alone."""

    def __init__(self, joined: Ranks) -> None:
        super().__init__()
        self.as_if_two = copy.copy(joined)
        self.as_if_two.world_size = 2

    def all_reduce(self, tensor: torch.Tensor) -> None:
        self.as_if_two.all_reduce(tensor)

    def broadcast(self, tensors: Sequence[torch.Tensor], source: int = 0) -> None:
        self.as_if_two.broadcast(tensors, source)


def main(folder: Path) -> None:
    device = announce_device()
    ranks = GroupOfOne(_join_group(folder))
    # The backend's own count of its collectives shows that they were neither skipped nor sent over gloo.
    backend = dist.group.WORLD._get_backend(torch.device(device))
    count_collectives = backend._get_sequence_number_for_group
    print(f"The group is {dist.get_backend()}, and tensors on {device} go over {backend.name()}.")
    assert backend.name() == {"cuda": "nccl", "cpu": "gloo"}[device]

    for dtype in (torch.float32, torch.bfloat16):
        before = count_collectives()
        _check_tensor_collectives(ranks, torch.randn(1 << 20, device=device, dtype=dtype))
        print(f"all_reduce, broadcast and all_gather of {dtype}: {count_collectives() - before} collectives.")
        assert count_collectives() - before >= 3
    assert ranks.as_if_two.all_reduce_numbers([1.5, 2]) == [1.5, 2]
    assert ranks.as_if_two.run_on_main(lambda: {"step": 3}) == {"step": 3}
    with mock.patch.object(dist, "all_gather", _all_gather_twice):
        assert ranks.as_if_two.all_gather_values("value") == ["value", "value"]
    print("Small messages pass through the same group.")

    file = write_experiment(folder, TINY, device)
    Trainer(load_experiment(file, {"output": folder / "plain"})).fit()
    with mock.patch.object(Ranks, "from_environment", return_value=ranks):
        trainer = Trainer(load_experiment(file, {"output": folder / "reduced"}))
    before = count_collectives()
    trainer.fit()
    print(f"{TINY.steps} steps of training made {count_collectives() - before} collectives. Against a run with none:")
    assert count_collectives() - before >= TINY.steps
    compare_runs(folder / "reduced", folder / "plain", tolerance=1e-3)
    dist.destroy_process_group()


def _all_gather_twice(parts: list[torch.Tensor], own: torch.Tensor, **options: Any) -> Any:
    """Fills the places of two ranks from a group of one."""
    distributed_c10d.all_gather(parts[:1], own, **options).wait()
    return distributed_c10d.all_gather(parts[1:], own, **options)


def _join_group(folder: Path) -> Ranks:
    """Lets podtrain start the group as it does for several processes, with its own choice of backends."""
    init_alone = functools.partial(dist.init_process_group, init_method=f"file://{folder}/store", rank=0, world_size=1)
    with mock.patch.dict(os.environ, WORLD_SIZE="2"), mock.patch.object(dist, "init_process_group", init_alone):
        return Ranks.from_environment(timeout_seconds=30)


def _check_tensor_collectives(ranks: Ranks, values: torch.Tensor) -> None:
    expected, gathered = values.clone(), [torch.zeros_like(values)]
    ranks.all_reduce(values)
    ranks.broadcast([values])
    dist.all_gather(gathered, values)  # in a group of one, only a collective with an output of its own moves data
    torch.testing.assert_close(gathered[0], expected, rtol=0, atol=0)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
