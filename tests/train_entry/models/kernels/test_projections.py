"""Joined linear layers and the gated MLP give the outputs and gradients of peft's and transformers' own modules."""

import copy

import peft
import pytest
import torch
from torch import nn

from tests.support.models.language_models import language_model
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels import products
from train_entry.models.kernels.modules import use_kernels
from train_entry.models.kernels.projections import joined

ADAPTERS = {
    "none": None,
    "all": {"target_modules": ["0", "1", "2"], "rank_pattern": {"1": 5}},
    "some": {"target_modules": ["0", "2"], "use_rslora": True},
    "dora": {"target_modules": ["1"], "use_dora": True},
    "bias": {"target_modules": ["0", "1", "2"], "bias": "all"},
}


def adapted(module, **keys):
    peft.inject_adapter_in_model(peft.LoraConfig(r=3, lora_alpha=7, **keys), module)
    for name, weight in module.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(weight, std=0.3)
    return module


def three_layers(adapter):
    torch.manual_seed(0)
    layers = nn.Sequential(nn.Linear(16, 24), nn.Linear(16, 8), nn.Linear(16, 8))
    return adapted(layers, **ADAPTERS[adapter]) if ADAPTERS[adapter] else layers


def with_kernels(module):
    use_kernels(module := copy.deepcopy(module), FastPath())
    return module


def side_by_side(layers, inputs):
    return torch.cat([layer(inputs) for layer in layers], -1)


def results(function, module, rows=37, order=1):
    """Returns the output, and the gradients of a loss or, with `order` 2, those of a penalty on its gradients."""
    torch.manual_seed(1)
    inputs = torch.randn(1, rows, 16, requires_grad=True)
    leaves = [inputs, *(weight for weight in module.parameters() if weight.requires_grad)]
    output = function(module, inputs)
    gradients = torch.autograd.grad(output.sin().mean(), leaves, create_graph=order == 2)
    if order == 2:
        gradients = torch.autograd.grad(sum(each.square().sum() for each in gradients), leaves)
    return output, gradients


@pytest.mark.parametrize("weights", ["copied", "in turn", "through oneDNN"])
@pytest.mark.parametrize("adapter", ADAPTERS)
def test_joined_layers_equal_the_layers_one_by_one(adapter, weights, monkeypatch, request):
    if weights != "copied":
        monkeypatch.setattr(products, "_MOST_JOINED_VALUES", 0)
    if weights == "through oneDNN":
        request.getfixturevalue("all_through_onednn")
    stock = three_layers(adapter)
    torch.testing.assert_close(results(joined, with_kernels(stock)), results(side_by_side, stock))


@pytest.mark.parametrize("adapter", ["none", "all"])
def test_a_penalty_on_the_gradients_has_the_stock_gradients(adapter, all_through_onednn):
    stock = three_layers(adapter)
    found, expected = results(joined, with_kernels(stock), order=2), results(side_by_side, stock, order=2)
    torch.testing.assert_close(found, expected, atol=1e-7, rtol=1e-4)


def test_a_layer_with_a_hook_or_another_forward_is_still_called():
    inputs, hooked, replaced = torch.ones(4, 16), *(with_kernels(three_layers("none")) for _ in range(2))
    hooked[1].register_forward_hook(lambda module, arguments, output: 0 * output)
    replaced[1].forward = lambda values: values.new_zeros(4, 8)
    for layers in (hooked, replaced):
        assert joined(layers, inputs).any(0).tolist() == [True] * 24 + [False] * 8 + [True] * 8


def test_a_hook_on_an_adapters_matrix_is_still_called():
    layers, seen = with_kernels(three_layers("all")), []
    layers[1].lora_A["default"].register_forward_hook(lambda module, arguments, output: seen.append(output.shape))
    joined(layers, torch.ones(4, 16))
    assert seen == [(4, 5)]


def test_each_adapter_with_dropout_draws_its_own_mask():
    layers = adapted(nn.Sequential(nn.Linear(16, 8), nn.Linear(16, 8)), target_modules=["0", "1"], lora_dropout=0.5)
    layers[1].load_state_dict(layers[0].state_dict())
    assert torch.equal(*joined(with_kernels(layers).eval(), torch.ones(4, 16)).chunk(2, 1))
    assert not torch.equal(*joined(with_kernels(layers).train(), torch.ones(4, 16)).chunk(2, 1))


@pytest.mark.parametrize("targets", [None, ["up_proj"], ["gate_proj", "up_proj", "down_proj"]])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_gated_mlp_equals_the_stock_one_and_keeps_two_wide_tensors_of_four(architecture, targets, all_through_onednn):
    def kept_width(module):
        kept = {}

        def keep(tensor):
            kept[tensor.untyped_storage().data_ptr()] = tensor
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
            module(torch.ones(40, 16, requires_grad=True))
        return sum(each.shape[-1] for each in kept.values() if len(each) == 40 and each.shape[-1] >= 32)

    stock = language_model(architecture).model.layers[0].mlp
    stock = adapted(stock, target_modules=targets) if targets else stock
    torch.testing.assert_close(results(nn.Module.__call__, with_kernels(stock)), results(nn.Module.__call__, stock))
    assert kept_width(with_kernels(stock)) == 2 * 32 < kept_width(stock)
