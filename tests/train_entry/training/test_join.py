"""A replica joins again after its group has broken."""

from unittest import mock

import pytest
import torch

from tests.support.own_tasks import Restless
from train_entry import load_experiment
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.runs.outcome import Outcome
from train_entry.training.join import join
from train_entry.training.load import context_for, load
from train_entry.training.replica import prepare
from train_entry.training.session import StandaloneSession


def train(output, exact, broken_step=None):
    """Returns the model's state after three steps, and the steps that `on_step` was called for."""
    keys = {"max_steps": 3, "batch_size": 24, "micro_batches": 2, "exact": exact}
    experiment, task, ranks = load_experiment({"name": "a", "output": output, "train": keys}), Restless(), Ranks()
    task.experiment = experiment
    task.batch = lambda data, draw: (ids := torch.stack([data[index] for index in draw.indices]), ids[:, :1].float())
    session, steps = StandaloneSession(ranks, experiment, {}), []
    replica = prepare(load(experiment, task, task.splits(), context_for(experiment, session)), ranks, session)
    for step in (1, 2, 3):
        loop = join(replica, ranks, session)
        loop.on_step = lambda step, losses: steps.append(step)
        if step == broken_step:  # in the last collective, after both forward passes have changed the buffers
            lost = mock.patch("train_entry.distributed.buffers.ModelBuffers.broadcast", side_effect=PeerLost("lost"))
            with lost, pytest.raises(PeerLost):
                loop.train_step()
            loop = join(replica, ranks, session)
            loop.on_step = lambda step, losses: steps.append(step)
        loop.train_step()
    replica.checkpointer.close()
    session.close(Outcome.success())
    return replica.module.model.state_dict(), steps


@pytest.mark.parametrize("exact", [False, True])
def test_a_step_that_is_done_again_leaves_no_trace_in_the_buffers_and_calls_on_step_once(tmp_path, exact):
    expected, _ = train(tmp_path / "whole", exact)
    state, steps = train(tmp_path / "broken", exact, broken_step=2)
    assert steps == [1, 2, 3] and state["norm.num_batches_tracked"] == (3 if exact else 6)
    torch.testing.assert_close(state, expected, rtol=0, atol=0)
