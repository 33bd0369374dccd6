"""`optimizer.type: muon` is a plain loop with torch's Muon for the hidden matrices and its AdamW for the rest."""

import copy
import re

import numpy as np
import pytest
import torch
import transformers
from torch import nn

from launcher.actions.runs.forking import fork
from tests.promises.test_exact import warnings_when_the_last_rank_has_another_torch
from tests.support.gpu import simulated_gpu
from tests.support.models.language_models import tiny_language_model
from tests.support.models.sized import sized_experiment
from tests.support.processes import on_ranks
from tests.support.training import checkpoint_tensors, fit, folder_of, history, stop_at, weights_of
from train_entry import Callback, InputError, Trainer, load_experiment
from train_entry.commands.checks import Machine, measure
from train_entry.config.optimization import Muon
from train_entry.data.loads import Load
from train_entry.models.memory.footprint import Footprint
from train_entry.optim import muon
from train_entry.optim.hidden_matrices import hidden_matrices
from train_entry.optim.optimizers import build_optimizer

long = pytest.mark.long


@pytest.fixture
def with_bf16_instructions(monkeypatch):
    monkeypatch.setattr(muon, "multiplies_in_bf16", lambda device: True)


class PlainLoop(Callback):
    """Gives a copy of the model each step's gradients, and steps torch's two optimizers."""

    def start(self, model, is_hidden, rates):
        self.model, self.rates = copy.deepcopy(model), rates
        weights = {name: weight for name, weight in self.model.named_parameters() if weight.requires_grad}
        hidden = [weights.pop(name) for name in list(weights) if re.search(is_hidden, name)]
        undecayed = [weights.pop(name) for name in list(weights) if re.search("bias|Norm|ln_", name)]
        self.muon = torch.optim.Muon(hidden, weight_decay=0.1, momentum=0.9, adjust_lr_fn="match_rms_adamw")
        groups = [{"params": list(weights.values())}, {"params": undecayed, "weight_decay": 0}]
        self.adamw = torch.optim.AdamW(groups, weight_decay=0.1, betas=(0.8, 0.99))

    def on_step(self, trainer, step, losses):
        for own, theirs in zip(self.model.parameters(), trainer.model.parameters(), strict=True):
            own.grad = theirs.grad.to_dense().clone() if theirs.requires_grad else None
        for optimizer, peak in zip((self.muon, self.adamw), self.rates, strict=True):
            for group in optimizer.param_groups:
                group["lr"] = peak * (1 - (step - 1) / 9)
            optimizer.step()


@pytest.mark.parametrize(
    ("name", "is_hidden"),
    [
        ("classification", r"layer\.\d.*(query|key|value|dense)\.weight"),
        ("causal_lm_with_lora", "lora_[AB]"),
        pytest.param("causal_lm_with_lora_in_bf16", "lora_[AB]", marks=long),
    ],
)
def test_a_run_gives_the_weights_of_a_plain_loop(make, with_bf16_instructions, name, is_hidden):
    keys = {"type": "muon", "lr": 0.01, "muon_lr": 0.03, "weight_decay": 0.1, "momentum": 0.9, "betas": [0.8, 0.99]}
    if "lora" in name:  # for which that rate is the default
        del keys["muon_lr"]
    plain = PlainLoop()
    trainer = Trainer(make(name) | {"optimizer": keys, "schedule": {"type": "linear"}}, callbacks=[plain])
    plain.start(trainer.model, is_hidden, rates=(0.03, 0.01))
    assert trainer.fit().step == 9
    for (name, found), expected in zip(trainer.model.named_parameters(), plain.model.parameters(), strict=True):
        if found.requires_grad:
            torch.testing.assert_close(found, expected, rtol=0, atol=2e-6, msg=name)


class Experts(nn.Module):
    def __init__(self, stack):
        super().__init__()
        self.up_proj = nn.Parameter(stack.clone())


def stepped(optimizer, weights, gradients):
    for step in gradients:
        for weight, gradient in zip(weights, step, strict=True):
            weight.grad = gradient
        optimizer.step()
    return torch.stack([weight.detach() for weight in weights])


@pytest.mark.parametrize("has_bf16", [True, False])
def test_each_expert_is_a_matrix_of_its_own_with_or_without_bf16_instructions(monkeypatch, has_bf16):
    stack, *gradients = torch.randn(4, 3, 48, 32, generator=torch.Generator().manual_seed(0))
    gradients = [each * torch.tensor([1.0, 1e-3, 0])[:, None, None] for each in gradients]
    apart = [nn.Parameter(each.clone()) for each in stack]
    reference = torch.optim.Muon(apart, lr=0.1, weight_decay=0, adjust_lr_fn="match_rms_adamw")
    expected = stepped(reference, apart, gradients)

    monkeypatch.setattr(muon, "multiplies_in_bf16", lambda device: has_bf16)
    model = Experts(stack)
    with torch.profiler.profile(record_shapes=True) as profile:
        (found,) = stepped(build_optimizer(Muon(type="muon", lr=0.1), model), [model.up_proj], [[g] for g in gradients])
    types = {event.input_dtypes[0] for event in profile.events() if event.name in ("aten::mm", "aten::addmm")}
    assert types == {"c10::BFloat16" if has_bf16 else "float"}
    assert (found - expected).norm() <= (0 if has_bf16 else 0.03) * (expected - stack).norm()
    assert found[2].equal(stack[2])


@pytest.mark.parametrize(
    ("architecture", "is_hidden"),
    [
        ("gpt2", r"\.c_\w+\.weight"),
        ("gpt_oss", r"_proj(\.weight)?$"),
        ("qwen3_5_moe_text", r"proj\w*(\.weight)?$"),
        *(pytest.param(name, r"layers.*_proj(\.weight)?$", marks=long) for name in ("llama", "mixtral", "qwen3_moe")),
        pytest.param("t5", r"\.([qkvo]|w[io])\.weight", marks=long),
    ],
)
def test_the_hidden_matrices_of_a_language_model(tmp_path, architecture, is_hidden):
    auto = transformers.AutoModelForSeq2SeqLM if architecture == "t5" else transformers.AutoModelForCausalLM
    model = auto.from_pretrained(tiny_language_model(tmp_path, architecture))
    assert hidden_names(model) == [name for name, _ in model.named_parameters() if re.search(is_hidden, name)] != []


def hidden_names(model):
    hidden = hidden_matrices(model)
    return [name for name, weight in model.named_parameters() if id(weight) in hidden]


def test_a_model_without_blocks_keeps_its_heads_and_tied_weights_for_adamw():
    layers = {"table": nn.Embedding(4, 4), "conv": nn.Conv1d(4, 4, 2)}
    model = nn.ModuleDict(layers | {name: nn.Linear(4, 4) for name in ("tied", "up", "gate", "side_head", "last")})
    model.tied.weight = model.table.weight
    assert hidden_names(model) == ["up.weight", "gate.weight"]


def test_a_model_without_hidden_matrices_gets_a_warning(messages):
    build_optimizer(Muon(type="muon"), nn.Linear(4, 4))
    assert "AdamW gets all the weights" in messages.text


def test_sharding_is_refused(make):
    with pytest.raises(InputError, match=r"train\.shard: .* muon needs their shapes"):
        load_experiment(make("classification_with_muon"), {"train.shard": "all"})


@long
def test_ranks_on_different_hardware_get_a_warning(make):
    values = make("probe") | {"optimizer": {"type": "muon"}}
    (warning,) = on_ranks(2, warnings_when_the_last_rank_has_another_torch, values, 2)[0]
    assert "2.99.0" in warning and "drift apart" in warning


@pytest.mark.parametrize("capability", [(9, 0), pytest.param((7, 5), marks=long)])
def test_a_gpu_follows_the_cpu_and_skips_a_step_that_overflows(make, tmp_path, capability):
    values = make("probe") | {"optimizer": {"type": "muon", "lr": 0.002}}
    values["model"]["dropout"], values["train"] = 0.0, {"precision": "fp16", "batch_size": 1}
    on_cpu = fit(values, {"output": tmp_path / "cpu"})
    with simulated_gpu(capability=capability):
        trainer = Trainer(values)
        trainer.fit()
        assert all(weight.is_cuda for weight in trainer.model.parameters())
        on_gpu = weights_of(trainer.model)
    norms = [row["gradient_norm"] for row in history(values["output"], "train")]
    assert norms[0] is None and norms[-1] > 0
    for name, weight in on_cpu.items():
        assert on_gpu[name] == pytest.approx(weight, abs=1e-3), name


@long
def test_a_fork_keeps_the_momentum_and_takes_new_rates(make, tmp_path):
    values = make("classification_with_muon")
    stop_at(values, 4)
    same, faster = (
        fit(fork(folder_of(values["output"]), name, "last", keys, weights_only=False).to_dict())
        for name, keys in (("same", {"optimizer.muon_lr": 0.01}), ("faster", {"optimizer.muon_lr": 0.02}))
    )
    np.testing.assert_equal(same, fit(values))
    assert any((faster[name] != same[name]).any() for name in same)


@long
@pytest.mark.parametrize("keys", [{}, {"model.lora": {"rank": 4}}])
def test_the_estimate_has_the_size_of_the_state(tmp_path, keys):
    experiment = load_experiment(sized_experiment(tmp_path, "llama"), keys | {"optimizer.type": "muon"})
    trainer = Trainer(experiment)
    trainer.fit()
    stored = checkpoint_tensors(tmp_path / "run")
    real = sum(tensor.nbytes for name, tensor in stored.items() if name.startswith("optimizer/state"))
    sizes = measure(experiment, Machine(0, None, has_bf16=False)).sizes
    estimate = Footprint.of(experiment, sizes, trainer.task.context.build, 1, 1).parts(Load(np.array([9])))
    assert estimate["optimizer"] == pytest.approx(real, rel=0.01)
