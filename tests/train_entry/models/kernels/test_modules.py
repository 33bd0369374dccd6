"""The fused LoRA layer and the norms give the stock modules' results in every precision, without their casts."""

import contextlib
import copy

import peft
import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from tests.support.models.language_models import language_model
from train_entry.errors import InputError
from train_entry.models.adaptations import FastPath
from train_entry.models.config import Lora
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.lora.adapter import AdapterPlan, add_adapter

TOKENS = 37
BF16, FP32 = torch.bfloat16, torch.float32


@pytest.fixture(params=["cpu", "simulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    if request.param == "simulated":
        request.getfixturevalue("gpu")
    return "cpu" if request.param == "cpu" else "cuda"


class ActivationPasses(TorchDispatchMode):
    """Names the casts, sums and element-wise products that write a wide row for each token."""

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        output, name = func(*args, **kwargs or {}), func.overloadpacket.__name__
        if name in ("_to_copy", "add", "mul") and TOKENS in output.shape and output.shape[-1] > 4:
            self.names.append(name)
        return output


def adapted_layer(dtype, dropout=0.0):
    """Returns a layer as peft alone makes it, with an adapter that has learnt something."""
    torch.manual_seed(0)
    config = peft.LoraConfig(r=4, lora_alpha=6, lora_dropout=dropout, target_modules=["0"])
    layer = peft.get_peft_model(nn.Sequential(nn.Linear(16, 24, dtype=dtype)), config).base_model.model[0]
    nn.init.normal_(layer.lora_B["default"].weight)
    return layer


def with_kernels(module, is_on=True):
    use_kernels(module := copy.deepcopy(module), FastPath(is_on))
    return module


def results(module, dtype, device, autocast=BF16, watching=None):
    """Returns the output and all gradients. `watching` is entered around both passes."""
    torch.manual_seed(1)
    inputs = torch.randn(1, TOKENS, 16).to(device, dtype).requires_grad_()
    direction = torch.randn(1, TOKENS, len(module.weight)).to(device, autocast)
    trained = [weight for weight in module.to(device).parameters() if weight.requires_grad]
    with watching or contextlib.nullcontext():
        with torch.autocast(device, autocast):
            output = module(inputs)
        return [output, *torch.autograd.grad(output, [inputs, *trained], direction)]


def passes_of(layer):
    results(layer, BF16, "cpu", watching=(passes := ActivationPasses()))
    return passes.names


def check_close(found, expected, tolerance):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert (ours.float() - theirs.float()).norm() <= tolerance * theirs.float().norm()


@pytest.mark.parametrize("dropout", [0.0, 0.25])
@pytest.mark.parametrize(("base", "autocast"), [(BF16, BF16), (FP32, BF16), (FP32, torch.float16)])
def test_a_lora_layer_has_the_output_and_the_gradients_of_pefts(device, base, autocast, dropout):
    stock = adapted_layer(base, dropout)
    if dropout:  # a GPU may draw other masks for another type or shape
        stock.lora_dropout["default"] = FixedDropout(dropout)
    found, expected = (results(layer, base, device, autocast) for layer in (with_kernels(stock), stock))
    assert [each.dtype for each in found] == [autocast, base, FP32, FP32]
    check_close(found, expected, torch.finfo(autocast).eps)


@pytest.mark.parametrize("trains", [True, False])
def test_an_adapters_term_below_the_rounding_of_bf16_still_counts_on_average(device, trains):
    layer, inputs = adapted_layer(BF16), torch.randn(4096, 16).to(device, BF16)
    layer.base_layer.bias, b = None, layer.lora_B["default"].weight.requires_grad_(False)
    term = 1e-4 * 1.5 * inputs.float() @ (b @ layer.lora_A["default"].weight).detach().T.to(device)
    b *= 1e-4
    base = inputs.float() @ layer.weight.float().T.to(device)

    def share_kept(module):
        with torch.set_grad_enabled(trains), torch.autocast(device, BF16):
            output = module.to(device).train(trains)(inputs)
        return float(((output.detach().float() - base.to(BF16).float()) * term).sum() / term.square().sum())

    assert share_kept(with_kernels(layer)) == pytest.approx(1, abs=0.1) and share_kept(layer) < 0.5


class FixedDropout(nn.Dropout):
    """A stand-in for dropout, with one mask in every call."""

    def forward(self, values):
        kept = torch.rand(TOKENS, 16, generator=torch.Generator().manual_seed(0)) > self.p
        return values * kept.to(values) / (1 - self.p)


def test_a_lora_layer_on_a_bf16_base_makes_no_pass_over_its_activations_but_the_products():
    stock = adapted_layer(BF16)
    assert passes_of(with_kernels(stock)) == []
    assert passes_of(stock).count("_to_copy") == 4
    assert passes_of(with_kernels(stock, is_on=False)).count("_to_copy") == 4


def test_the_layers_that_peft_runs_cast_no_input_under_autocast_and_compute_in_fp32_outside_it():
    model = language_model("llama").to(BF16)
    add_adapter(AdapterPlan(model, None, type(model)), Lora(rank=4))
    layer, types = model.model.layers[0].self_attn.q_proj, []
    assert "_to_copy" not in passes_of(layer)
    layer.lora_B["default"].register_forward_hook(lambda module, inputs, output: types.append(output.dtype))
    assert with_kernels(layer)(torch.ones(1, 16, dtype=BF16)).dtype == BF16 and types == [FP32]


@pytest.mark.parametrize(("weights", "inputs"), [(BF16, BF16), (FP32, FP32), (FP32, BF16)])
def test_a_norm_has_the_stock_output_and_gradients_under_autocast(device, weights, inputs):
    stock = LlamaRMSNorm(16).to(weights)
    nn.init.normal_(stock.weight)
    found, expected = (results(norm, inputs, device) for norm in (with_kernels(stock), stock))
    check_close(found, expected, 1e-6 if inputs == FP32 else torch.finfo(BF16).eps)


@pytest.mark.parametrize("smallest", [1e-6, 1e-30, 0.0])
def test_a_norm_with_a_weight_near_zero_has_the_stock_gradients(smallest):
    stock = LlamaRMSNorm(16)
    stock.weight.detach().normal_()[3] = smallest
    check_close(results(with_kernels(stock), FP32, "cpu"), results(stock, FP32, "cpu"), 1e-6)


def halve_in_place(module, inputs, output):
    return output.mul_(0.5)


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("changer", ["task", "hook", "router"])
def test_a_norms_output_may_be_changed_in_place(changer, recomputes):
    config = {"router_jitter_noise": 0.3} if changer == "router" else {}
    stock = language_model("mixtral" if config else "llama", **config).model.train()
    stock.config.router_jitter_noise = 0.0  # as in a model around it, whose config is another
    if changer == "hook":
        stock.layers[0].input_layernorm.register_forward_hook(halve_in_place)

    def gradients(model):
        if recomputes:
            model.activation_checkpointing_enable({"use_reentrant": False})
        torch.manual_seed(0)
        states = model(torch.arange(3, 12)[None], use_cache=False).last_hidden_state
        states = states.mul_(0.5) if changer == "task" else states
        return torch.autograd.grad(states, list(model.parameters()), torch.randn_like(states))

    check_close(gradients(with_kernels(stock)), gradients(stock), 1e-4)


def test_any_other_change_of_a_norms_output_is_refused_in_a_recomputed_layer():
    model = with_kernels(language_model("llama").model.train())
    model.layers[0].mlp.register_forward_pre_hook(lambda module, inputs: inputs[0].mul_(0.5))
    model.activation_checkpointing_enable({"use_reentrant": False})
    states = model(torch.arange(3, 12)[None], use_cache=False).last_hidden_state
    with pytest.raises(InputError, match="RMS norm in place"):
        states.sum().backward()
