"""The first start cuts a step and its validation to fit the device, and the run keeps that cut."""

import gc
import os
from unittest import mock

import numpy as np
import pytest
import torch

from launcher.actions.checking.plan import check_plan
from launcher.actions.checking.previewing import describe_data
from tests.support.gpu import simulated_gpu
from tests.support.models.sized import sized_experiment
from tests.support.processes import on_ranks
from tests.support.training import encoded, fit, folder_of, history, train, train_until
from train_entry import Callback, Trainer, load_experiment
from train_entry.commands.loaded_model import LoadedModel
from train_entry.commands.models import ModelRequest, find_model
from train_entry.distributed.gradients import norm
from train_entry.models.memory import cutting
from train_entry.storage import Location
from train_entry.tasks.causal_lm.task import CausalLM
from train_entry.tasks.registry import spec_of
from train_entry.training.starting import micro_batches

MIB = 1 << 20
SMALL_GPU = 1190 * MIB
"""It has room for CUDA's context, and about 45 MiB besides."""


def stored(values):
    return folder_of(values["output"]).checkpoints.newest().state["progress"]


def on_host_of(size):
    return mock.patch.object(micro_batches, "total_memory", return_value=size)


@pytest.mark.parametrize("name", ["llama", *(pytest.param(each, marks=pytest.mark.long) for each in ("bert", "t5"))])
def test_a_step_is_cut_to_fit_a_gpu_as_validate_foretells(tmp_path, name, messages):
    values = sized_experiment(tmp_path, name, rows=72)
    experiment = load_experiment(values)
    with simulated_gpu(count=1, memory=SMALL_GPU):
        foretold = check_plan(experiment, *describe_data(experiment), None).estimate.micro_batches
        train(values)
        assert 10 * MIB < torch.cuda.max_memory_allocated() < 45 * MIB
    assert 1 < stored(values)["micro_batches"] == foretold < 12
    assert f"cut into {foretold} micro-batches" in messages.text and "However" not in messages.text


def test_a_resume_on_a_larger_machine_keeps_the_cut_and_has_the_bits_of_that_number(tmp_path, messages):
    values = sized_experiment(tmp_path, "bert", rows=12)
    values["train"] |= {"exact": True, "epochs": 2}
    with on_host_of(500 * MIB):
        train_until(values, 1)
    count = stored(values)["micro_batches"]
    assert count > 1 and f"set train.micro_batches: {count}." in messages.text
    assert "However a step is cut" in messages.text and "set train.gradient_checkpointing" in messages.text
    resumed, given = fit(values), fit(values, {"output": str(tmp_path / "given"), "train.micro_batches": count})
    np.testing.assert_equal(resumed, given)
    assert stored(values)["token_budget"] == stored({"output": tmp_path / "given"})["token_budget"]


def test_a_step_that_takes_next_to_no_memory_is_not_cut_however_full_the_machine_is(make):
    with on_host_of(500 * MIB):
        train_until(values := make(), 1)
    assert stored(values)["micro_batches"] == 1


def test_a_model_of_unknown_memory_keeps_one_micro_batch_for_each_process(make):
    with on_host_of(MIB):
        train_until(values := make("text_to_pose"), 1)
    assert stored(values)["micro_batches"] == 1


def train_with_a_small_last_rank(values):
    with on_host_of(500 * MIB if os.environ["RANK"] == "1" else 1 << 40):
        train(values)


@pytest.mark.long
@pytest.mark.parametrize("shard", ["none", "all"])
def test_the_smallest_rank_decides_and_the_count_is_a_multiple_of_the_processes(tmp_path, shard):
    values = sized_experiment(tmp_path, "llama", rows=36)
    values["train"]["shard"] = shard
    on_ranks(2, train_with_a_small_last_rank, values)
    assert stored(values)["micro_batches"] > 2 and stored(values)["micro_batches"] % 2 == 0


class Peak(Callback):
    def on_step(self, trainer, step, losses):
        self.bytes = torch.cuda.max_memory_allocated()


def peak_up_to_the_last_step(values):
    gc.disable()  # a buffer that waits for a collection takes its memory too
    with mock.patch.dict(norm._CHUNK, cuda=1 << 16):  # whose scratch space is small only beside a real model
        Trainer(values, callbacks=[peak := Peak()]).fit()
    return peak.bytes


@pytest.mark.long
@pytest.mark.parametrize("keys", [{}, {"shard": "all"}, {"shard": "all", "exact": True}, {"exact": True}], ids=str)
def test_the_whole_estimate_is_above_the_tensors_on_each_of_two_gpus(tmp_path, keys):
    values = sized_experiment(tmp_path, "llama", rows=4)
    config = {"model_type": "llama", "hidden_size": 256, "intermediate_size": 896, "num_hidden_layers": 4}
    config |= {"num_attention_heads": 4, "vocab_size": 2048}
    values["model"] = {"tokenizer": values["model"]["pretrained"], "config": config}
    values["train"] |= {"epochs": 2, "gradient_checkpointing": "all"} | keys
    experiment = load_experiment(values)
    with simulated_gpu(count=2):
        parts = check_plan(experiment, *describe_data(experiment), None).estimate.as_json()["parts"]
        peak = max(on_ranks(2, peak_up_to_the_last_step, values))
    assert 0.5 < peak / (sum(parts.values()) - parts["libraries"]) < 1


def test_validation_and_generation_stay_within_the_stored_budget_and_score_the_same(make, tmp_path, monkeypatch):
    values = make("causal_lm")
    values["train"] = {"max_steps": 1, "batch_size": 8, "micro_batches": 8}
    values |= {"schedule": {}, "validation": {"on_train": True}}
    values["model"]["generation"] = {"max_new_tokens": 6, "num_beams": 2}
    train(values, {"output": str(tmp_path / "whole")})

    monkeypatch.setattr(cutting, "_LEAST_INFERENCE_BYTES", 0)
    trainer, scored, cached = Trainer(values), [], []
    forward, generate = CausalLM.forward, trainer.model.generate

    def recording_forward(task, model, batch):
        scored.extend([] if model.training else [len(batch.tokens.lengths) * batch.tokens.lengths.max()])
        return forward(task, model, batch)

    def recording_generate(input_ids, **keywords):
        cached.append(2 * len(input_ids) * (input_ids.shape[1] + 6))
        return generate(input_ids=input_ids, **keywords)

    monkeypatch.setattr(CausalLM, "forward", recording_forward)
    monkeypatch.setattr(trainer.model, "generate", recording_generate)
    trainer.fit()
    budget = stored(values)["token_budget"]
    assert max(scored) <= budget and max(cached) <= budget < 8 * trainer.task.lengths(encoded(trainer, "train")).max()
    (cut,), (whole,) = (history(output, "val") for output in (values["output"], tmp_path / "whole"))
    assert cut == {key: pytest.approx(value) if isinstance(value, float) else value for key, value in whole.items()}

    found = find_model(ModelRequest(run=values["output"], split="val"), tmp_path / "fetched", labelled=True)
    assert LoadedModel(found, Location(str(tmp_path / "cache")), "cpu").task.context.token_budget == budget


class Comparing(CausalLM):
    needs_micro_batches = True

    def scores(self, statistics, losses):
        return {"batches": statistics["batches"]}

    def statistics(self, model, output, batch):
        return {"batches": 1}


def test_a_loss_that_compares_examples_keeps_its_validation_batches(make):
    values = make("causal_lm") | {"train": {"batch_size": 8, "micro_batches": 1}}
    with Trainer(values, task=Comparing()) as trainer:
        trainer.task.context.token_budget = 1
        assert trainer.evaluate("val")["batches"] == 1


@pytest.mark.parametrize("task", ["causal_lm", "seq2seq"])
def test_a_sharded_run_logs_generations_only_on_request(make, task):
    def logged(overrides):
        spec = spec_of(load_experiment(values, overrides))
        return spec.logged_predictions(spec.splits().val)

    values, sharded = make(task), {"train.shard": "all"}
    assert [logged({}), logged(sharded), logged(sharded | {"validation.examples": 2})] == [3, 0, 2]
