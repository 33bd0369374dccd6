"""Sharding a user's own model, which may do what no transformer does."""

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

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


class Block(nn.Module):
    """Its output is a view. It may call a block that is no submodule of it."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(40, 40), nn.Linear(40, 40)

    def forward(self, hidden, inner=torch.tanh):
        return self.second(inner(self.first(hidden)).tanh()).view(-1, 40)


class Irregular(nn.Module):
    """Calls its blocks in an order that its habit gives. A condition on the points holds on some ranks only."""

    def __init__(self, habit):
        super().__init__()
        self.habit = habit
        self.first = nn.Linear(2, 40)
        self.blocks = nn.ModuleList(Block() for _ in range(6))
        self.blocks[4].unused = nn.Parameter(torch.ones(2, 2))

    def forward(self, points):
        return IRREGULAR[self.habit](self.blocks, self.first(points), points[0, 0] < 0.5).mean(1)


def through(blocks, hidden, order):
    for number in order:
        hidden = blocks[number](hidden)
    return hidden


def scaled_by_a_gradient(blocks, hidden, sometimes):
    scale = torch.autograd.grad(through(blocks, hidden, range(6)).sum(), hidden)[0].abs().sum() if sometimes else 1
    return through(blocks, hidden, range(6)) * (1 + scale)


def in_segments(use_reentrant):
    def run(blocks, hidden, sometimes):
        segments = 2 if sometimes and torch.is_grad_enabled() else 1
        return checkpoint_sequential(list(blocks), segments, hidden, use_reentrant=use_reentrant)

    return run


IRREGULAR = {
    "alternates": lambda blocks, hidden, _: through(blocks, hidden, [0, 3, 1, 4, 2, 5]),
    "turns round": lambda blocks, hidden, sometimes: through(blocks, hidden, range(6)[:: -1 if sometimes else 1]),
    "runs twice": lambda blocks, hidden, sometimes: through(blocks, hidden, [*range(6)] * (2 if sometimes else 1)),
    "drops an output": lambda blocks, hidden, _: [through(blocks, hidden, range(4)), blocks[5](hidden)][0],
    "changes a view": lambda blocks, hidden, _: blocks[1](blocks[0](hidden).relu_()),
    "nests": lambda blocks, hidden, _: blocks[1](blocks[4](blocks[0](hidden), blocks[2]), blocks[3]),
    "recomputes inside a block": lambda blocks, hidden, _: blocks[1](
        blocks[0](hidden, lambda inner: checkpoint(blocks[0].first, inner, use_reentrant=False))
    ),
    "differentiates": lambda blocks, hidden, sometimes: scaled_by_a_gradient(
        blocks, hidden, sometimes and torch.is_grad_enabled()
    ),
    "recomputes segments": in_segments(use_reentrant=False),
    "recomputes re-entrantly": in_segments(use_reentrant=True),
}


class Product(Task):
    def __init__(self, habit):
        self.habit = habit

    def splits(self):
        points = torch.rand(30, 2, generator=torch.Generator().manual_seed(0))
        return Splits(list(points[:25]), list(points[25:]))

    def build_model(self):
        if self.habit == "scales":
            return nn.Sequential(nn.Linear(2, 40), Scaled(), nn.Linear(40, 1), nn.Flatten(0))
        return Irregular(self.habit) if self.habit in IRREGULAR else Model(self.habit)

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


def fit_irregular(habits, folder, shard, exact):
    """Returns each habit's losses and gradient norms."""
    for habit in habits:
        train = {"max_steps": 3, "batch_size": 8, "micro_batches": 5, "shard": shard, "exact": exact}
        values = {"name": "own", "output": str(folder / habit), "train": train, "logging": {"every_steps": 1}}
        Trainer(values | {"optimizer": {"type": "sgd", "lr": 0.1}}, Product(habit)).fit()
    return {
        habit: [row[key] for row in history(folder / habit) for key in ("loss", "gradient_norm") if key in row]
        for habit in habits
    }


@pytest.mark.parametrize(
    ("processes", "shard", "exact"),
    [
        (2, "all", True),
        *(
            pytest.param(*case, marks=pytest.mark.long)
            for case in [(3, "all", False), (4, "node", True), (4, "node", False)]
        ),
    ],
)
def test_blocks_that_run_in_any_order_on_each_rank_train_as_unsharded(tmp_path, processes, shard, exact):
    per_node = 2 if shard == "node" else processes
    found = on_ranks(processes, fit_irregular, list(IRREGULAR), tmp_path / "sharded", shard, exact, per_node=per_node)[
        0
    ]
    for habit, expected in fit_irregular(IRREGULAR, tmp_path / "whole", "none", exact).items():
        assert len(expected) >= 6 and found[habit] == (expected if exact else pytest.approx(expected, rel=1e-4)), habit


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
