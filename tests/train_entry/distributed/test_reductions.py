"""The two ways to sum gradients, on real ranks, with buckets of a few values."""

import math
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.support.processes import on_ranks
from tests.support.training import history
from train_entry import Splits, Task, Trainer
from train_entry.distributed.gradients import buffer as gradients
from train_entry.distributed.gradients.exact_sum import plan_rounds
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.strategy import Replicated
from train_entry.errors import TrainingError

SCALES = [1e-4, 1.0, 1e4]


@given(st.integers(1, 200), st.integers(1, 40))
def test_rounds_keep_the_order_and_give_no_rank_more_than_its_share(micro_batches, world_size):
    rounds = plan_rounds(micro_batches, world_size)
    assert [number for shares in rounds for share in shares for number in share] == list(range(micro_batches))
    assert all(len(shares) <= world_size for shares in rounds)
    assert sum(len(shares[0]) for shares in rounds) == math.ceil(micro_batches / world_size)
    assert all(len(share) == 1 or share.start % 4 == 0 for shares in rounds for share in shares)


def test_four_micro_batches_for_each_rank_take_one_round():
    assert plan_rounds(8, 2) == [[range(4), range(4, 8)]]


def strategy_for(model, exact, micro_batches, bucket_bytes=1000):
    strategy = Replicated(ModelState(model), exact)
    strategy.join(Ranks.from_environment(60))
    with mock.patch.object(gradients, "BUCKET_BYTES", bucket_bytes):
        return strategy, strategy.track_gradients(model.parameters(), 1, micro_batches)


def gradient_of(number, scale):
    """Heavy tails, so that the values within one tensor differ greatly too."""
    generator = np.random.default_rng([number, SCALES.index(scale)])
    return (generator.standard_normal(5000) * generator.lognormal(0, 2, 5000) * scale).astype(np.float32)


def summed(exact, counts):
    found = {}
    for micro_batches in counts:
        model = nn.ParameterList(torch.zeros(5000) for _ in SCALES)
        strategy, own = strategy_for(model, exact, micro_batches, bucket_bytes=25_000)

        def forward_backward(number, model=model):
            torch.autograd.backward(list(model), [torch.from_numpy(gradient_of(number, scale)) for scale in SCALES])

        for _ in range(2):  # the second step must forget the first
            strategy.accumulate(own, forward_backward)
            strategy.finish_backward()
        found[micro_batches] = np.stack([weight.grad.numpy() for weight in model])
    return found


@pytest.mark.parametrize("world_size", [3, *(pytest.param(size, marks=pytest.mark.long) for size in (2, 5))])
def test_any_number_of_micro_batches_is_summed_in_the_documented_order(world_size):
    counts = [1, 3, 4, 6, 9, 12, 14, 21]
    for found in [summed(True, counts), *on_ranks(world_size, summed, True, counts)]:
        for count in counts:
            parts = [np.stack([gradient_of(number, scale) for scale in SCALES]) for number in range(count)]
            groups = [sum(parts[start : start + 4]) for start in range(0, count, 4)]
            np.testing.assert_array_equal(found[count], sum(groups))


def test_exact_sums_are_as_close_to_float64_as_plain_ones_for_tensors_that_differ_by_1e8():
    counts = [3, 8, 32]
    exact, plain = on_ranks(3, summed, True, counts)[0], summed(False, counts)
    for count in counts:
        for index, scale in enumerate(SCALES):
            parts = np.stack([gradient_of(number, scale) for number in range(count)]).astype(np.float64)
            # Each value's error counts against its own size, so that large values cannot hide the small ones'.
            ours, theirs = (abs(each[count][index] - parts.sum(0)) / abs(parts).sum(0) for each in (exact, plain))
            assert ours.mean() <= theirs.mean() and ours.max() < 4e-7, (count, scale)


class Layers(nn.Module):
    def __init__(self, flaw=None):
        super().__init__()
        torch.manual_seed(0)
        self.layers, self.flaw = nn.ModuleList(nn.Linear(20, 20) for _ in range(4)), flaw

    def forward(self, number, on_first_layer=lambda _: None):
        hidden = self.layers[0](torch.full((20,), number + 1.0))
        hidden.register_hook(on_first_layer)
        for index, layer in enumerate(self.layers[1:]):
            if not (self.flaw == "unused" and index == 1 and number % 2):
                hidden = layer(hidden)
        if self.flaw == "shared" and number == 3:  # on one rank alone
            for _ in range(2):
                hidden = checkpoint(self.layers[3], hidden, use_reentrant=True)
        return hidden.sum()


def collectives_started_before_the_first_layers_backward(exact):
    model, counts = Layers(), []
    strategy, own = strategy_for(model, exact, 2)
    name = "start_all_to_all" if exact else "start_all_reduce"
    with mock.patch.object(Ranks, name, autospec=True, side_effect=getattr(Ranks, name)) as start:
        strategy.accumulate(own, lambda number: model(number, lambda _: counts.append(start.call_count)).backward())
        strategy.finish_backward()
    return counts[0], start.call_count


@pytest.mark.parametrize("exact", [False, True])
def test_the_reduction_overlaps_the_backward_pass(exact):
    for early, in_all in on_ranks(2, collectives_started_before_the_first_layers_backward, exact):
        assert (early, in_all) == (5, 7)


def gradients_of_layers(flaw):
    model = Layers(flaw)
    strategy, own = strategy_for(model, False, 4)
    for _ in range(2):
        strategy.accumulate(own, lambda number: model(number).backward())
        strategy.finish_backward()
    return [weight.grad.numpy() for weight in model.parameters()]


@pytest.mark.parametrize("flaw", ["unused", "shared"])
def test_a_weight_with_no_gradient_or_several_on_one_rank_is_still_summed_rightly(flaw):
    model = Layers(flaw)
    for number in range(4):
        model(number).backward()
    for found in on_ranks(2, gradients_of_layers, flaw):
        for gradient, weight in zip(found, model.parameters(), strict=True):
            np.testing.assert_allclose(gradient, weight.grad, rtol=1e-5, atol=1e-5)


class Spoiled(Task):
    """Example 5 alone gives the weight `gradient`, with a finite loss."""

    def __init__(self, gradient):
        self.gradient = gradient

    def splits(self):
        return Splits([torch.tensor([self.gradient if index == 5 else 0.1]) for index in range(8)])

    def build_model(self):
        return nn.Linear(1, 1, bias=False)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        output = model(torch.ones_like(batch))
        output.register_hook(lambda gradient: gradient * batch.to(gradient.dtype))
        return output.float()

    def losses(self, output, batch):
        return {"loss": output.sum()}


def train_spoiled(output, gradient, precision):
    train = {"max_steps": 8, "batch_size": 8, "micro_batches": 8, "exact": True, "precision": precision}
    try:
        Trainer({"name": "a", "output": output, "train": train}, Spoiled(gradient)).fit()
    except TrainingError as error:
        return str(error)
    return [row["gradient_norm"] for row in history(output)]


@pytest.mark.parametrize("gradient", [math.nan, math.inf])
def test_a_gradient_that_is_not_finite_in_one_micro_batch_stops_every_rank(tmp_path, gradient):
    for message in on_ranks(3, train_spoiled, str(tmp_path), gradient, "fp32"):
        assert message.startswith("The gradient is not finite at step 1")


def test_an_fp16_overflow_in_one_micro_batch_skips_the_same_updates_at_any_count(tmp_path):
    alone = train_spoiled(tmp_path / "1", 50.0, "fp16")
    assert alone[:3] == [None] * 3 and alone[3:] == pytest.approx([50.7 / 8] * 5, rel=1e-3)
    assert on_ranks(3, train_spoiled, str(tmp_path / "3"), 50.0, "fp16")[0] == alone
