"""What a sharded step asks of the host and of the GPU's memory, as the first of 64 ranks on the simulated GPU.

torch's `fake` process group stands in for the other 63. It moves no data, so the losses mean nothing.
"""

import contextlib
from unittest import mock

import pytest
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from tests.support.cases import write_chats
from tests.support.gpu import current_gpu, is_on_gpu, simulated_gpu
from tests.support.gpu.device import tensors_in
from tests.support.models.language_models import tiny_language_model
from train_entry import Callback, Trainer, load_experiment
from train_entry.distributed.ranks import Pending
from train_entry.distributed.sharding.schedule import Forecast

RANKS = 64
COLLECTIVES = ["allreduce", "broadcast", "allgather", "all_gather_single", "reduce_scatter_single", "all_to_all_single"]
long = pytest.mark.long


class CountedWork:
    """Counts a wait with a time limit, which under NCCL blocks the host."""

    def __init__(self, work):
        self._work = work

    def wait(self, timeout=None):
        if timeout:
            current_gpu().waits.append("collective")
        return self._work.wait()


@contextlib.contextmanager
def among_fake_ranks(note):
    """Calls `note` with the name of each collective on the GPU, and with "host" for each on the host."""

    def counted(name):
        original = getattr(dist.ProcessGroup, name)

        def method(group, *arguments):
            is_on_host = not any(map(is_on_gpu, tensors_in(*arguments)))
            note("host" if is_on_host else name)
            work = original(group, *arguments)
            return work if is_on_host else CountedWork(work)

        return method

    dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=RANKS)
    try:
        with (
            mock.patch.multiple(dist.ProcessGroup, **{name: counted(name) for name in COLLECTIVES}),
            mock.patch.object(dist, "get_backend", return_value="cpu:gloo,cuda:nccl"),
        ):
            yield
    finally:
        dist.destroy_process_group()


class Counted(Exception):
    """Ends a run without the checkpoint of a stop, which would wait for the other ranks' pieces."""


class SecondStep(Callback):
    """Keeps the collectives and the host's waits of the second step, which has no start-up in it."""

    def __init__(self):
        self.calls, self.blocks = [], []
        self.most_whole = self.most_gradients = 0

    def note(self, call):
        self.calls.append(call)
        weights = [block.weights[0].whole for block in self.blocks]
        self.most_whole = max(self.most_whole, sum(each.untyped_storage().nbytes() > 0 for each in weights))
        self.most_gradients = max(self.most_gradients, sum(each.grad is not None for each in weights))

    def on_step(self, trainer, step, losses):
        if step == 2:
            self.waits = list(current_gpu().waits)
            raise Counted
        self.calls, self.blocks = [], trainer.task.adaptations.sharding.blocks
        current_gpu().waits.clear()


def second_step(make, folder, layers, task="causal_lm", changes=None):
    values = make(task) | {"output": str(folder / f"run-{layers}")}
    values["data"]["train"] = str(write_chats(folder / "many.jsonl", RANKS, seed=0))
    values["model"]["pretrained"] = str(tiny_language_model(folder / f"model-{layers}", num_hidden_layers=layers))
    values["train"] = {"max_steps": 9, "batch_size": RANKS, "micro_batches": RANKS, "shard": "all", "device": "cuda"}
    values["validation"] = {"every_steps": 9}
    step = SecondStep()
    with simulated_gpu(), among_fake_ranks(step.note), pytest.raises(Counted):
        Trainer(load_experiment(values, changes), callbacks=[step]).fit()
    return step


@pytest.mark.parametrize(
    ("task", "changes"),
    [
        ("causal_lm", {}),
        pytest.param("causal_lm", {"train.gradient_checkpointing": "all"}, marks=long),
        pytest.param("causal_lm", {"train.exact": True}, marks=long),
        pytest.param("causal_lm_with_lora", {}, marks=long),
    ],
    ids=str,
)
def test_the_hosts_collectives_and_waits_do_not_grow_with_the_layers(make, tmp_path, task, changes):
    shallow, deep = (second_step(make, tmp_path, layers, task, changes) for layers in (8, 32))
    assert deep.calls.count("host") == shallow.calls.count("host") > 0
    assert deep.waits == shallow.waits and "collective" in deep.waits
    assert deep.waits[0] == "collective"  # so none was inside a pass
    assert (deep.most_whole, deep.most_gradients) == (2, 0 if "lora" in task else 1)

    # Each block is gathered twice, but for the last, and each gather is started before the reduction beside it.
    reduction = "all_to_all_single" if "train.exact" in changes else "reduce_scatter_single"
    gather, reductions = ["all_gather_single"], [] if "lora" in task else [reduction]
    backward = 2 * gather + 29 * (reductions + gather) + 3 * reductions
    on_gpu = [call for call in deep.calls if call not in ("host", "allreduce")]
    outer = (2 if "lora" in task else 1) * gather
    assert on_gpu == outer + 32 * gather + backward + [reduction]


@long
def test_an_agreement_before_each_gather_and_a_wait_for_it_are_counted(make, tmp_path, monkeypatch):
    monkeypatch.setattr(Forecast, "expected", lambda forecast: {forecast._last[0]})
    monkeypatch.setattr(Pending, "wait_on_stream", Pending.wait)
    shallow, deep = (second_step(make, tmp_path, layers) for layers in (8, 32))
    assert deep.calls.count("host") >= shallow.calls.count("host") + 24
    assert len(deep.waits) >= len(shallow.waits) + 3 * 24
