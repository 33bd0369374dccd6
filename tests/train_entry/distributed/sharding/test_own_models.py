"""Sharding a user's own model, which may do what no transformer does."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.processes import on_ranks
from tests.support.training import history
from train_entry import InputError, Splits, Task, Trainer


class Model(nn.Module):
    """Its blocks share a matrix, one is frozen, and one never runs. One weight has no values."""

    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.first = nn.Linear(2, 40)
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 40)) for _ in range(5))
        self.blocks[1][0].weight = self.blocks[0][0].weight
        self.blocks[3].requires_grad_(False)
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.kept = [self.first.weight]

    def forward(self, points):
        hidden = self.first(points)
        for number in range(4):
            if self.habit == "skips" and number == 2 and points[0, 0] < 0.5:
                continue
            for _ in range(2 if self.habit == "repeats" else 1):
                block = self.blocks[number]
                hidden = checkpoint(block, hidden, use_reentrant=False) if self.habit == "repeats" else block(hidden)
        if self.habit == "reaches into a block":
            hidden = hidden @ self.blocks[2][0].weight
        if self.habit == "keeps a reference":
            hidden = hidden + points @ self.kept[0].T
        return hidden.mean(1)


class Scaled(nn.Linear):
    def __init__(self):
        super().__init__(40, 40)
        self.inner = nn.Module()
        self.inner.scale = nn.Parameter(torch.rand(1, 40))

    def forward(self, hidden):
        return super().forward(hidden).float() * self.inner.scale


class Product(Task):
    def __init__(self, habit):
        self.habit = habit

    def splits(self):
        points = torch.rand(30, 2, generator=torch.Generator().manual_seed(0))
        return Splits(list(points[:25]), list(points[25:]))

    def build_model(self):
        if self.habit == "scales":
            return nn.Sequential(nn.Linear(2, 40), Scaled(), nn.Linear(40, 1), nn.Flatten(0))
        return Model(self.habit)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch)

    def losses(self, output, batch):
        return {"loss": (output - batch.prod(1)).square().sum()}


def fit(habit, output, shard, **keys):
    train = {"epochs": 2, "batch_size": 8, "micro_batches": 5, "shard": shard} | keys
    values = {"name": "own", "output": str(output), "train": train, "validation": {"batch_size": 2}}
    values["optimizer"] = {"type": "adamw", "lr": 0.01, "weight_decay": 0.1}
    with Trainer(values, Product(habit)) as stopped:
        stopped.step()
    trainer = Trainer(values, Product(habit))
    trainer.fit()
    return trainer.evaluate()


def fit_each(habits, folder):
    return [fit(habit, folder / f"{habit}-sharded", "all") for habit in habits]


def test_blocks_that_are_shared_frozen_unused_repeated_or_skipped_on_one_rank_train_as_unsharded(tmp_path):
    habits = ["skips", "repeats"]
    for habit, scores in zip(habits, on_ranks(2, fit_each, habits, tmp_path)[1], strict=True):
        assert scores == pytest.approx(fit(habit, tmp_path / habit, "none"), abs=1e-5)
        found, expected = ([row["loss"] for row in history(tmp_path / name)] for name in (f"{habit}-sharded", habit))
        assert found == pytest.approx(expected, abs=1e-5)


def fit_exactly_in_bf16(output, shard):
    return fit("scales", output, shard, exact=True, precision="bf16")


def test_a_matrix_that_autocast_leaves_in_32_bits_is_not_rounded(tmp_path):
    sharded = on_ranks(2, fit_exactly_in_bf16, tmp_path / "sharded", "all")
    assert sharded[0] == fit_exactly_in_bf16(tmp_path / "whole", "none")


def error_of(habit, folder):
    with pytest.raises(InputError) as raised:
        fit(habit, folder, "all")
    return str(raised.value)


@pytest.mark.parametrize(
    ("habit", "message"),
    [
        ("reaches into a block", "the weight blocks.2.0.weight is used while it is sharded"),
        ("keeps a reference", "the weight first.weight is used through a reference from before it was sharded"),
    ],
)
def test_a_weight_that_is_used_where_it_is_not_whole_is_named(tmp_path, habit, message):
    assert message in on_ranks(2, error_of, habit, tmp_path / "run")[0]
