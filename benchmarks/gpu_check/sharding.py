"""Shards a model over two processes that share the one GPU, stops and resumes them, and compares with one process.

NCCL refuses two processes on one GPU, so their collectives go over gloo. A group of one then passes the same
collectives through NCCL.
"""

import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
import transformers

from benchmarks.gpu_check.device import announce_device
from benchmarks.gpu_check.experiments import TINY
from benchmarks.gpu_check.two_processes import TOLERANCES, compare_with_one_process, experiment_in
from train_entry import Trainer
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.weights import local_piece


def main(folder: Path) -> None:
    device = announce_device()
    exit_code = compare_with_one_process(folder, device, _train_sharded, "sharded")
    load = transformers.AutoModelForSequenceClassification.from_pretrained
    exports = [load(folder / f"{name}-fp32/model").state_dict() for name in ("sharded", "one")]
    torch.testing.assert_close(*exports, rtol=0, atol=TINY.lr)
    print("transformers loads the sharded export, and its weights are those of the other.")
    _check_collectives(folder, device)
    sys.exit(exit_code)


def _train_sharded(file: Path) -> None:
    for precision in TOLERANCES:
        experiment = experiment_in(file, precision, "sharded", {"train.shard": "all"})
        with Trainer(experiment) as stopped:
            assert stopped.step().step == TINY.steps // 2
        trainer = Trainer(experiment)
        trainer.fit()
        pieces = [local_piece(weight) for weight in trainer.model.parameters()]
        assert {piece.device.type for piece in pieces} == {experiment.train.device}
        assert sum(piece.numel() for piece in pieces) < 0.6 * trainer.model.num_parameters()


def _check_collectives(folder: Path, device: str) -> None:
    backend = {"cuda": "nccl", "cpu": "gloo"}[device]
    dist.init_process_group(backend, init_method=f"file://{folder}/alone", rank=0, world_size=1)
    values, ranks = torch.randn(1 << 20, device=device), Ranks()
    received, gathered = torch.zeros_like(values), torch.zeros_like(values)
    with mock.patch.object(ranks, "world_size", 2):  # alone, it would copy and make no call
        ranks.start_all_to_all(received, values).wait()
        ranks._start(dist.all_gather_into_tensor, gathered.view(torch.uint8), values.view(torch.uint8)).wait()
    assert torch.equal(received, values) and torch.equal(gathered, values)
    print(f"The all-to-all and the all-gather pass through {backend} in a group of one.")
    dist.destroy_process_group()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
