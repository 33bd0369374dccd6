"""The state goes from the ranks that have it to those that lack it, on simulated GPUs."""

import contextlib
import math
from unittest import mock

import pytest
import torch

from tests.support.gpu import current_gpu
from tests.support.processes import on_ranks
from train_entry import load_experiment
from train_entry.checkpointing.state import flatten_state
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.tasks.registry import task_of
from train_entry.training.starting.join import join
from train_entry.training.starting.load import context_for, load
from train_entry.training.starting.replica import prepare
from train_entry.training.starting.session import StandaloneSession
from train_entry.training.starting.transfers import Transfers, plan_transfers


@pytest.mark.parametrize(("holders", "lacking"), [(1, 1), (8, 8), (8, 3), (1, 63), (3, 20)])
def test_each_lacking_rank_receives_once_and_the_senders_double(holders, lacking):
    ready_at = dict.fromkeys(range(holders), 0)
    for sender, receiver in plan_transfers(range(holders), range(holders, holders + lacking)):
        assert receiver not in ready_at
        ready_at[sender] = ready_at[receiver] = ready_at[sender] + 1
    assert len(ready_at) == holders + lacking
    assert max(ready_at.values()) == math.ceil(math.log2(1 + lacking / holders))


def test_a_peer_cannot_have_a_file_written_outside_the_models_folder(tmp_path):
    transfers = Transfers(Ranks(), torch.device("cpu"))
    stand_in_for_peer = mock.patch.object(transfers, "_receive_header", return_value={"../outside": 0})
    with stand_in_for_peer, pytest.raises(PeerLost, match="outside the model's folder"):
        transfers.receive_folder(tmp_path / "model", sender=1)
    assert not list(tmp_path.iterdir())


class Worker:
    """One rank of a job whose groups all have the same processes. A new replica stands for a newcomer."""

    def __init__(self, output):
        train = {"max_steps": 9, "batch_size": 24, "micro_batches": 3, "precision": "fp32"}
        values = {"name": "a", "task": "tests.support.tasks.drill_task:Drilled", "output": output}
        values |= {"train": train, "validation": {"every_steps": 1, "metric": "age", "mode": "min"}}
        values |= {"model": {"ballast_mb": 1}, "optimizer": {"type": "adamw", "lr": 0.01}}
        self.experiment, self.ranks = load_experiment(values), Ranks.from_environment(60)
        self.session = StandaloneSession(self.ranks, self.experiment, {})
        self.session.outlives_group = True

    def new_replica(self):
        task, context = task_of(self.experiment), context_for(self.experiment, self.session)
        return prepare(load(self.experiment, task, task.splits(), context), Ranks(), self.session)

    def join(self, replica):
        """Returns the loop, and how many tensors this rank has sent or received over NCCL."""
        current_gpu().operators.clear()
        current_gpu().waits.clear()
        return join(replica, self.ranks, self.session), current_gpu().operators["nccl.send"]

    def assert_all_have_one_state(self, replica):
        states = self.ranks.all_gather_values({name: each.cpu() for name, each in state_of(replica).items()})
        torch.testing.assert_close(states[1:], states[:-1], rtol=0, atol=0)
        assert any(name.endswith("exp_avg") for name in states[0])

    @contextlib.contextmanager
    def cut_off_after_the_last_tensor(self):
        with mock.patch.object(Ranks, "barrier", side_effect=PeerLost("lost")), pytest.raises(PeerLost):
            yield


def state_of(replica):
    tensors, _ = flatten_state(replica.module.strategy.state, replica.module.optimizer)
    return {name: tensor.detach().clone() for name, tensor in tensors.items()}


def files_of(replica):
    folder = replica.output.best_model.folder
    return folder and {path.name: path.read_bytes() for path in folder.iterdir()}


def take_in_newcomers(output):
    worker = Worker(output)
    rank, replica = worker.ranks.rank, worker.new_replica()
    worker.join(replica)[0].train_to_next_validation()

    older, replica = replica, worker.new_replica() if rank == 2 else replica
    loop, transfers = worker.join(replica)
    worker.assert_all_have_one_state(replica)
    assert bool(transfers) == (rank != 1) and replica.state.progress.step == 1
    assert files_of(replica) and files_of(replica) == files_of(older)
    loop.train_to_next_validation()
    loop.checkpoint()
    replica.output.uploader.flush()

    # The checkpoint has the best model now. Rank 1 is new, and rank 2 comes back with the state of step 1.
    replica = [replica, worker.new_replica(), older][rank]
    before, position = state_of(replica), replica.position
    with worker.cut_off_after_the_last_tensor():
        worker.join(replica)
    torch.testing.assert_close(state_of(replica), before, rtol=0, atol=0)
    assert replica.position == position

    worker.join(replica)
    copies_to_host = current_gpu().waits.count("copy to host")
    worker.assert_all_have_one_state(replica)
    assert bool(copies_to_host) == (rank == 2) and replica.state.progress.step == 2
    assert files_of(replica) is None and replica.output.best_model.loaded.step == 1


def test_only_senders_and_newcomers_take_part_and_a_cut_leaves_each_state_whole(gpu, tmp_path):
    on_ranks(3, take_in_newcomers, tmp_path / "run", per_node=1)


def come_back_as_a_nodes_second_rank(output):
    worker = Worker(output)
    older = replica = worker.new_replica()
    worker.join(replica)[0].train_to_next_validation()
    replica = worker.new_replica() if worker.ranks.rank else replica
    worker.join(replica)[0].train_to_next_validation()

    with worker.cut_off_after_the_last_tensor():
        worker.join(older)
    assert (older.state is None) == (worker.ranks.rank == 1)
    assert "copy to host" not in current_gpu().waits
    worker.join(older)
    worker.assert_all_have_one_state(older)


@pytest.mark.long
def test_only_a_nodes_first_rank_keeps_an_older_state_while_it_receives(gpu, tmp_path):
    on_ranks(2, come_back_as_a_nodes_second_rank, tmp_path / "run")
