"""On a GPU, autograd runs the backward pass in a thread of its own, with its own node numbers and context variables."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from tests.support.models.language_models import tiny_language_model
from tests.support.processes import on_ranks
from tests.support.training import history, train
from train_entry.distributed.sharding.unit import Unit


@contextlib.contextmanager
def stand_in_for_device_thread():
    """On CPU, a backward pass runs in whichever thread calls it."""
    backward = torch.autograd.backward

    def in_thread(*arguments, **keywords):
        thread.submit(backward, *arguments, **keywords).result()

    with ThreadPoolExecutor(1) as thread, mock.patch("torch.autograd.backward", in_thread):
        yield


def count_gathers_of_both(values, keys):
    counts = []
    for name, context in [("caller", contextlib.nullcontext), ("thread", stand_in_for_device_thread)]:
        with context(), mock.patch.object(Unit, "start_gather", autospec=True, side_effect=Unit.start_gather) as gather:
            train(values, keys | {"output": f"{values['output']}-{name}"})
        counts.append(gather.call_count)
    return counts


@pytest.mark.long
@pytest.mark.parametrize("task", ["classification", "causal_lm", "seq2seq"])
def test_a_sharded_run_that_recomputes_there_has_the_same_bits_and_gathers(make, tmp_path, task):
    values = make(task, val=3)
    if task == "causal_lm":  # whose experts are cast through a context variable
        values["model"]["pretrained"] = str(tiny_language_model(tmp_path / "mixture", "mixtral"))
    values["train"] = {"max_steps": 2, "batch_size": 6, "micro_batches": 3, "precision": "bf16", "shard": "all"}
    keys = {"train.gradient_checkpointing": "all", "schedule.warmup_steps": 0}
    for in_caller, in_thread in on_ranks(2, count_gathers_of_both, values, keys):
        assert in_caller == in_thread > 0
    assert history(f"{values['output']}-thread") == history(f"{values['output']}-caller")
