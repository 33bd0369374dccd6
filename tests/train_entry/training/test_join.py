"""A replica joins again after its group has broken."""

from unittest import mock

import pytest
import torch

from train_entry import load_experiment
from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.runs.outcome import Outcome
from train_entry.tasks.registry import task_of
from train_entry.training.starting.join import join
from train_entry.training.starting.load import context_for, load
from train_entry.training.starting.replica import prepare
from train_entry.training.starting.session import StandaloneSession


def train(output, exact, broken_step=None):
    """Returns the model's state after three steps, and the steps that `on_step` was called for."""
    keys = {"max_steps": 3, "batch_size": 24, "micro_batches": 2, "exact": exact}
    experiment = load_experiment(
        {"name": "a", "task": "tests.support.tasks.own_tasks:Restless", "output": output, "train": keys}
    )
    task, ranks, steps = task_of(experiment), Ranks(), []
    session = StandaloneSession(ranks, experiment, {})
    replica = prepare(load(experiment, task, task.splits(), context_for(experiment, session)), ranks, session)

    def step_in_a_new_group():
        loop = join(replica, ranks, session)
        loop.on_step = lambda step, losses: steps.append(step)
        loop.train_step()

    for step in (1, 2, 3):
        if step == broken_step:  # in its last collective, after both forward passes have changed the buffers
            with mock.patch.object(ModelBuffers, "broadcast", side_effect=PeerLost("lost")), pytest.raises(PeerLost):
                step_in_a_new_group()
        step_in_a_new_group()
    replica.output.uploader.close()
    session.close(Outcome.success())
    return replica.module.model.state_dict(), steps


@pytest.mark.parametrize(("exact", "forward_passes"), [(False, 6), (True, 3)])
def test_a_step_that_is_done_again_restores_the_buffers_and_calls_on_step_once(tmp_path, exact, forward_passes):
    state, steps = train(tmp_path, exact, broken_step=2)
    assert (steps, state["norm.num_batches_tracked"]) == ([1, 2, 3], forward_passes)


@pytest.mark.parametrize("broken_step", [1, 2])
def test_it_leaves_no_trace_in_an_exact_run(tmp_path, broken_step):
    broken, whole = train(tmp_path / "broken", True, broken_step), train(tmp_path / "whole", True)
    torch.testing.assert_close(broken, whole, rtol=0, atol=0)
