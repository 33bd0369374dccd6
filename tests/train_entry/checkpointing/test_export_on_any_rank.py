"""Each node of a job keeps the best model, and uploads it if it takes over. So any rank must write the whole model."""

import torch.distributed as dist

from tests.support.processes import on_ranks
from train_entry import Trainer
from train_entry.checkpointing.best_model import write_model


def files_written(values, parent):
    trainer = Trainer(values)
    (folder := parent / f"rank-{dist.get_rank()}").mkdir()
    write_model(trainer.task, trainer.model, folder)
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def test_a_follower_writes_the_files_that_the_first_rank_does(make, tmp_path):
    first, follower = on_ranks(2, files_written, make(), tmp_path)
    assert {"model.safetensors", "config.json"} <= first.keys()
    assert follower.keys() == first.keys() and follower == first
