"""Which layers are recomputed, and that the choice changes no bit."""

import contextlib
import os
from unittest import mock

import numpy as np
import pytest
import torch

from launcher.actions.checking.plan import check_plan
from launcher.actions.checking.previewing import describe_data
from tests.support.gpu import simulated_gpu
from tests.support.models.sized import MODELS, sized_experiment
from tests.support.models.stock_losses import LENGTHS, gradients, model_of, our_loss, random_tokens, stock_loss
from tests.support.processes import on_ranks, podtrain, write_experiment
from tests.support.training import folder_of, last_checkpoint, train
from train_entry import Callback, Trainer, load_experiment
from train_entry.commands.checks import Machine, measure
from train_entry.config.loop import Train
from train_entry.data.loads import Load
from train_entry.errors import InputError
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.memory import recomputing
from train_entry.models.memory.cutting import room_for_activations
from train_entry.models.memory.footprint import GIB, Footprint
from train_entry.runs.build_settings import BuildSettings
from train_entry.training.starting import activation_room

KEY, long = "train.gradient_checkpointing", pytest.mark.long


class Recomputed(Callback):
    """Counts the layers that each step recomputes. With `layers`, it gives the run room for about so many."""

    def __init__(self, layers=None):
        self.layers, self.counts = layers, [0]

    def on_step(self, trainer, step, losses):
        self.counts.append(0)
        if self.layers is not None:
            recomputation = trainer.task.adaptations.recomputation
            recomputation.room = (self.layers + 1.1) * recomputation._most_bytes

    def run(self, values, overrides):
        stock = recomputing.same_attention_when_recomputing

        def counting(model):
            def contexts():
                self.counts[-1] += 1
                return stock(model)()

            return contexts

        with mock.patch.object(recomputing, "same_attention_when_recomputing", counting):
            Trainer(load_experiment(values, overrides), callbacks=[self]).fit()
        return self.counts[:-1]


def with_dropout(folder, name):
    values = sized_experiment(folder, name)
    values["model"]["dropout"] = 0.1
    values["train"] |= {"epochs": 3}
    return values


SETTINGS = {"fp32": {}, "lora": {"train.precision": "bf16", "model.lora": {"rank": 4, "dropout": 0.1}}}


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        pytest.param(name, setting, marks=() if (name, setting) in (("bert", "fp32"), ("llama", "lora")) else long)
        for name in sorted(MODELS.keys() - {"albert"})
        for setting in SETTINGS
    ],
)
def test_the_bits_are_the_same_whichever_layers_are_recomputed(tmp_path, name, setting):
    values, counts = with_dropout(tmp_path, name), {}
    ways = {"none": (False, None), "all": ("all", None), "one": (1, None), "some": (True, 1), "spare": (True, None)}
    for way, (asked, layers) in ways.items():
        counts[way] = Recomputed(layers).run(values, SETTINGS[setting] | {KEY: asked, "output": str(tmp_path / way)})
        assert last_checkpoint(tmp_path / way) == last_checkpoint(tmp_path / "none"), way
    first, *later = every = counts["all"]
    assert counts["none"] == [0, 0, 0] and counts["spare"] == [first, 0, 0] and counts["some"][0] == first
    assert all(0 < some < most for some, most in zip(counts["some"][1:], later, strict=True))
    if name in ("bert", "llama"):
        assert every == [3, 3, 3] and counts["one"] == [1, 1, 1]


def test_a_gpu_keeps_what_it_has_room_for_and_validate_gives_the_least(tmp_path):
    values = sized_experiment(tmp_path, "llama")
    config = {"model_type": "llama", "hidden_size": 64, "intermediate_size": 256, "num_hidden_layers": 8}
    values["model"] = {"tokenizer": values["model"]["pretrained"], "config": config | {"num_attention_heads": 2}}
    values["model"]["config"]["vocab_size"] = 512
    values["train"] |= {"epochs": 2, "micro_batches": 1, "gradient_checkpointing": True}
    experiment = load_experiment(values)
    with simulated_gpu(count=1):
        least = sum(check_plan(experiment, *describe_data(experiment), None).estimate.as_json()["parts"].values())

    def recomputed_and_peak(spare):
        with simulated_gpu(count=1, memory=int((least + spare) / 0.9)):
            return Recomputed().run(values, {"output": str(tmp_path / str(spare))})[
                1
            ], torch.cuda.max_memory_allocated()

    (every, lowest), (none, highest) = recomputed_and_peak(0), recomputed_and_peak(GIB)
    some, peak = recomputed_and_peak(highest - lowest)
    assert every == 8 and none == 0 and 0 < some < 8
    assert lowest < least - GIB and lowest < peak < lowest + 0.7 * (highest - lowest)


def test_the_room_is_shared_out_and_shrinks_with_what_others_hold_and_with_the_last_peak(tmp_path):
    experiment = load_experiment(sized_experiment(tmp_path, "bert"), {KEY: True})
    sizes, load = measure(experiment, Machine(0, None, has_bf16=False)).sizes, Load(np.array([100, 50]))

    def room(processes=1, free=19, freed=0):
        footprint = Footprint.of(experiment, sizes, BuildSettings(), 1, processes)
        return room_for_activations(footprint, load, 20 * GIB, free * GIB, freed * GIB) / GIB

    assert 8 < room() < 12 and 0 < 4 * room(processes=4) < room()
    assert 0 < room(free=5) < 3 and room(free=1) == 0
    assert room(freed=14) == pytest.approx(room(free=5), abs=0.01) and room(processes=2, freed=9) == 0


def layer_that_keeps(room):
    layer, recomputation = torch.nn.Linear(256, 256), recomputing.Recomputation(mock.Mock(wraps=recompute))
    recomputation.call(layer, lambda values: layer(values).exp(), torch.ones(8, 256))
    recomputation.room = room
    return recomputation, lambda rows: recomputation.call(layer, lambda values: layer(values).exp(), rows)


def recompute(*arguments):
    return torch.utils.checkpoint.checkpoint(*arguments, use_reentrant=False)


def test_passes_share_the_room_until_their_backward_pass_and_a_larger_input_is_not_trusted():
    recomputation, call = layer_that_keeps(room=3 * 2 * 8 * 256 * 4)  # a call saves its input and its output
    outputs = [call(torch.ones(8, 256)) for _ in range(3)]
    assert recomputation._recompute.call_count == 2
    outputs[0].sum().backward()
    call(torch.ones(8, 256))
    assert recomputation._recompute.call_count == 2
    outputs.clear()
    call(torch.ones(12, 256))
    assert recomputation._recompute.call_count == 3


def test_a_kept_activation_that_is_changed_in_place_is_refused():
    output = layer_that_keeps(room=GIB)[1](torch.ones(8, 256))
    with pytest.raises(InputError, match="activations in place"):
        output.add_(1).sum().backward()


@pytest.mark.parametrize("name", ["input_layernorm", "self_attn.k_proj", "mlp.act_fn", "mlp.down_proj"])
def test_a_hook_may_be_removed_before_its_layer_is_recomputed(name):
    model, tokens, seen = model_of("llama"), random_tokens(LENGTHS), []
    expected = gradients(model, stock_loss(model, tokens))
    use_kernels(model, FastPath())
    recomputing.enable_recomputation(model, Train(gradient_checkpointing="all"))
    with model.model.layers[0].get_submodule(name).register_forward_hook(lambda *arguments: seen.append(name)):
        loss = our_loss(model, tokens)
    torch.testing.assert_close(gradients(model, loss), expected, atol=1e-3, rtol=1e-4)
    assert seen


@pytest.mark.parametrize("asked", [-1, "some", 0.5])
def test_another_value_is_refused(make, asked):
    with pytest.raises(InputError, match="gradient_checkpointing: expected true, false, all, or a number of layers"):
        load_experiment(make(), {KEY: asked})


def train_with_room_on_one_rank(values, overrides):
    without_room = mock.patch.object(activation_room, "free_memory", return_value=0)
    with without_room if os.environ["RANK"] == "1" else contextlib.nullcontext():
        return Recomputed().run(values, overrides)


@long
@pytest.mark.parametrize("name", ["llama", "bert", "t5"])
def test_the_ranks_of_a_sharded_model_need_not_agree(tmp_path, name):
    values = with_dropout(tmp_path, name)
    values["train"] |= {"exact": True, "micro_batches": 2, "shard": "all"}
    on_ranks(2, train, values)
    keys = {KEY: True, "output": str(tmp_path / "recomputed")}
    first, second = on_ranks(2, train_with_room_on_one_rank, values, keys)
    assert first[1:] == [0, 0] and all(second)
    assert last_checkpoint(keys["output"]) == last_checkpoint(values["output"])


CRAMPED_TASK = """
import os, torch
from train_entry.tasks.causal_lm.task import CausalLM

class Cramped(CausalLM):
    def losses(self, output, batch):
        if self.adaptations.recomputation.room:
            {failure}
        return super().losses(output, batch)
"""


@long
@pytest.mark.parametrize("failure", ["raise torch.OutOfMemoryError('CUDA out of memory.')", "os.kill(os.getpid(), 9)"])
def test_a_run_whose_kept_activations_do_not_fit_goes_on_and_recomputes_all(tmp_path, monkeypatch, failure):
    values = with_dropout(tmp_path, "llama")
    values["train"] |= {"exact": True, "micro_batches": 1, "gradient_checkpointing": True}
    train(values, {"output": str(tmp_path / "whole")})
    (tmp_path / "cramped.py").write_text(CRAMPED_TASK.format(failure=failure))
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    said = podtrain("run", write_experiment(tmp_path, values | {"task": "cramped:Cramped"})).stderr
    assert "every layer is recomputed" in said and folder_of(values["output"]).status().attempts == 2
    assert last_checkpoint(values["output"]) == last_checkpoint(tmp_path / "whole")
