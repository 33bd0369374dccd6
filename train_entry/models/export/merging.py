"""Merges an adapter into its base. The merged weights are deferred, and computed a block of rows at a time."""

import copy
import functools
from dataclasses import dataclass
from typing import Any

import torch
from peft.tuners.lora.layer import Linear, LoraLayer, ParamWrapper
from peft.tuners.trainable_tokens import TrainableTokensLayer
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from torch import Tensor, nn

from train_entry.distributed.deferred import Deferred, Recipe, replace_tensors, values_of
from train_entry.models.export.row_blocks import by_rows, rows_of


@dataclass(frozen=True)
class Update:
    """A weight as it was before training, and after it."""

    before: Tensor
    after: Tensor


@torch.no_grad()
def merge_adapter(model: Any) -> list[Update]:
    """Takes peft's layers out of the model, and gives it the weights that they stand for. Returns their updates.

    Each sum is made in float64, and rounded once to fp32.
    """
    tables = {
        module.token_adapter.get_base_layer().weight: _with_trained_rows(module.token_adapter)
        for module in model.modules()
        if isinstance(module, TrainableTokensWrapper)
    }
    layers = [module for module in model.modules() if isinstance(module, BaseTunerLayer)]
    updates = [_merge_layer(layer) for layer in layers if not isinstance(layer, TrainableTokensLayer)]
    _unwrap_children(model)
    replace_tensors(model, lambda tensor: tables.get(tensor, tensor))

    head = model.get_output_embeddings()
    has_own_head = head is not None and head.weight is not model.get_input_embeddings().weight
    # In BART the key also ties the encoder's embeddings to the decoder's.
    if has_own_head and getattr(model.config, "tie_word_embeddings", False) and not model.config.is_encoder_decoder:
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        model.all_tied_weights_keys = {}
    return updates


def _unwrap_children(parent: nn.Module) -> None:
    for name, child in list(parent._modules.items()):
        if isinstance(child, ModulesToSaveWrapper):
            (child,) = child.modules_to_save.values()
        if isinstance(child, TrainableTokensWrapper):
            child = child.token_adapter.get_base_layer()
        if isinstance(child, BaseTunerLayer):
            child = child.get_base_layer()
        if child is not None:
            parent._modules[name] = child
            _unwrap_children(child)


def _with_trained_rows(layer: Any) -> Tensor:
    """Returns the table of peft's layer for single tokens, with their trained rows in it."""
    ((name, trained),) = layer.trainable_tokens_delta.items()
    trained = values_of(trained)
    table, ids = layer.get_base_layer().weight.detach(), torch.tensor(layer.token_indices[name])

    def make_rows(rows: slice) -> Tensor:
        inside = (rows.start <= ids) & (ids < rows.stop)
        return rows_of(table, rows).float().index_copy(0, ids[inside] - rows.start, trained.detach()[inside].float())

    return by_rows(table.shape, torch.float32, make_rows)


def _merge_layer(layer: Any) -> Update:
    """Gives the base of one of peft's layers its merged weight. A module that shared the old weight keeps that."""
    base, name, (adapter,) = layer.get_base_layer(), _weight_name(layer), layer.active_adapters
    before = getattr(base, name).detach()

    def merged_whole() -> Tensor:
        return _merged_by_peft(layer, values_of(before), {})[name]

    if isinstance(layer, ParamWrapper) and before.ndim == 3:
        after = by_rows(before.shape, torch.float32, functools.partial(_merged_experts, layer, adapter, before))
    elif _merges_by_rows(layer, adapter):
        after = by_rows(before.shape, torch.float32, functools.partial(_merged_rows, layer, adapter, before))
    else:
        after = Deferred(torch.empty(before.shape, device="meta"), before.device, Recipe(merged_whole))
    may_change_bias = not isinstance(layer, LoraLayer) or layer.lora_bias.get(adapter)
    if may_change_bias and getattr(base, "bias", None) is not None:
        base.bias = nn.Parameter(_merged_by_peft(layer, values_of(before), {})["bias"])
    setattr(base, name, nn.Parameter(after, requires_grad=False))
    return Update(before, after)


def _weight_name(layer: Any) -> str:
    return str(layer.parameter_name) if isinstance(layer, ParamWrapper) else "weight"


def _merges_by_rows(layer: Any, adapter: str) -> bool:
    """Tells whether each merged row depends on no other. DoRA's norms run down the rows of a transposed weight."""
    if not isinstance(layer, Linear):
        return False
    return adapter not in layer.lora_variant or (layer.use_dora[adapter] and not layer.fan_in_fan_out)


def _merged_rows(layer: Any, adapter: str, weight: Tensor, rows: slice) -> Tensor:
    a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
    parts = {a: a[:, rows]} if layer.fan_in_fan_out else {b: b[rows]}
    if layer.use_dora[adapter]:
        magnitude = layer.lora_magnitude_vector[adapter].weight
        parts[magnitude] = magnitude[rows]
    return _merged_by_peft(layer, rows_of(weight, rows), parts)["weight"]


@torch.no_grad()
def _merged_experts(layer: Any, adapter: str, stack: Tensor, experts: slice) -> Tensor:
    """Returns some experts of a merged stack. peft's own merge takes a stack of one for a linear layer's weight."""
    left, right, scaling = layer.get_delta_factors(adapter)  # in the type of the merged stack, which is fp32
    merged = _in_float64(rows_of(stack, experts))
    return merged.baddbmm_(_in_float64(left[experts]), _in_float64(right[experts]), alpha=scaling).float()


@torch.no_grad()
def _merged_by_peft(layer: Any, weight: Tensor, parts: dict[Any, Tensor]) -> dict[str, Tensor]:
    """Has peft merge a copy of its layer in float64, and returns the parameters of that copy's base.

    The copy has this `weight` in its base, and these `parts` in place of some of its own parameters.
    """
    parts = parts | {getattr(layer.get_base_layer(), _weight_name(layer)): weight}
    stand_ins = {id(whole): nn.Parameter(_in_float64(part)) for whole, part in parts.items()}
    stand_in = copy.deepcopy(layer, stand_ins).double()
    stand_in.merge()
    return {name: merged.detach().float() for name, merged in stand_in.get_base_layer().named_parameters()}


def _in_float64(tensor: Tensor) -> Tensor:
    return values_of(tensor).detach().to(torch.float64, copy=True)
