"""Linear layers, with or without LoRA. Several that read the same input run as one."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import autocast_type, cast_once
from train_entry.distributed.forward_wrapping import is_traced, is_watched
from train_entry.models.kernels import products
from train_entry.models.kernels.dropout import dropout_rate
from train_entry.models.kernels.linear import Activation, Factors, linear_map
from train_entry.models.kernels.onednn import uses_onednn


class _LowRank(NamedTuple):
    """A LoRA layer's term, which is scaling (dropout(x) A') B'."""

    a: Tensor
    b: Tensor
    scaling: float
    dropout: nn.Module | None


class _Layer(NamedTuple):
    weight: Tensor
    """(out_features, in_features)."""
    bias: Tensor | None
    low_rank: _LowRank | None = None


def is_linear(module: nn.Module) -> bool:
    """Tells whether the module is torch's linear layer, GPT-2's, or peft's LoRA layer, and no subclass of one."""
    return type(module) is nn.Linear or _is_conv1d(module) or _is_lora(module)


def linear(module: nn.Module, values: Tensor) -> Tensor | None:
    """Returns the output of a module that `is_linear`, or None if its own `forward` should compute that."""
    if (output := packed_product([module], values)) is not None:
        return output
    if (layer := _layer_of(module)) is None or (dtype := _compute_type(values, [layer])) is None:
        return None
    is_faster = layer.low_rank or uses_onednn(values, dtype, layer.weight.shape[0])
    return _project([layer], values, dtype) if is_faster or layer.weight.is_mkldnn else None


def joined(modules: Sequence[nn.Module], values: Tensor) -> Tensor:
    """Returns the outputs of the modules side by side, as (..., sum of their out_features)."""
    if not (is_traced() or any(map(is_watched, modules))):
        if (output := packed_product(modules, values)) is not None:
            return output
        layers = [layer for module in modules if (layer := _layer_of(module))]
        if len(layers) == len(modules) and _are_alike(layers) and (dtype := _compute_type(values, layers)):
            return _project(layers, values, dtype)
    return torch.cat([module(values) for module in modules], -1)


def after_activation(module: nn.Module, activation: Activation, values: Tensor) -> Tensor | None:
    """Returns `module(activation(values))` without keeping the activation's output, or None if it cannot."""
    layer = None if is_watched(module) else _layer_of(module)
    if layer and _are_alike([layer]) and _compute_type(values, [layer]) == values.dtype:
        return _project([layer], values, values.dtype, activation)
    return None


def packed_product(modules: Sequence[Any], values: Tensor, gate: tuple[str, str] | None = None) -> Tensor | None:
    """Returns `products.multiply_packed` for the modules, or None unless all are packed in the type to compute in."""
    layers = []
    for module in modules:
        if type(module) is not nn.Linear or not (weight := module.weight).is_mkldnn:
            return None
        layers.append((weight, None if (bias := module.bias) is None else bias.to(weight.dtype)))
    dtype = autocast_type(values) or values.dtype
    if torch.is_grad_enabled() or not values.numel() or any(weight.dtype != dtype for weight, _ in layers):
        return None
    return products.multiply_packed(values.to(dtype), layers, gate)


def _layer_of(module: Any) -> _Layer | None:
    if type(module) is nn.Linear:
        return _Layer(module.weight, module.bias)
    if _is_conv1d(module):
        return _Layer(module.weight.T, module.bias)
    if not _is_lora(module) or len(module.lora_A) != 1 or module.lora_variant or module.merged:
        return None
    (name,), base = module.lora_A, module.base_layer
    if is_watched(base) or module.lora_bias[name] or (layer := _layer_of(base)) is None:
        return None
    if module.disable_adapters:
        return layer
    a, b, dropout = module.lora_A[name], module.lora_B[name], module.lora_dropout[name]
    if is_watched(a) or is_watched(b):
        return None
    drops = isinstance(dropout, nn.Dropout) and dropout_rate(dropout)
    return _Layer(*layer[:2], _LowRank(a.weight, b.weight, module.scaling[name], dropout if drops else None))


def _is_conv1d(module: nn.Module) -> bool:
    return (type(module).__name__, type(module).__module__) == ("Conv1D", "transformers.pytorch_utils")


def _is_lora(module: nn.Module) -> bool:
    return (type(module).__name__, type(module).__module__) == ("Linear", "peft.tuners.lora.layer")


def _are_alike(layers: Sequence[_Layer]) -> bool:
    """Tells whether one product can serve the layers. Each adapter that has dropout draws a mask of its own."""
    kinds = {(layer.bias is None, layer.weight.dtype, layer.weight.is_mkldnn) for layer in layers}
    return len(kinds) == 1 and not any(layer.low_rank and layer.low_rank.dropout for layer in layers)


def _compute_type(values: Tensor, layers: Sequence[_Layer]) -> torch.dtype | None:
    """Returns autocast's type, or else that of all the factors. An adapter may have more bits than its base."""
    if values.dtype != torch.float64 and (dtype := autocast_type(values)):
        return dtype
    weights = [layer.weight for layer in layers] + [layer.low_rank.a for layer in layers if layer.low_rank]
    return values.dtype if all(weight.dtype == values.dtype for weight in weights) else None


def _project(
    layers: Sequence[_Layer], values: Tensor, dtype: torch.dtype, activation: Activation | None = None
) -> Tensor:
    inputs = values.to(dtype)
    # A frozen weight is cast for each product. To keep its copy would take half of the base's memory again.
    weights = [cast_once(layer.weight, dtype) if layer.weight.requires_grad else layer.weight for layer in layers]
    biases = [layer.bias for layer in layers if layer.bias is not None]
    bias = _concatenated(biases) if biases else None
    a = b = dropped = None
    if adapters := [layer.low_rank for layer in layers if layer.low_rank]:
        a, b = _concatenated([each.a for each in adapters]).to(dtype), _joined_b(layers).to(dtype)
        dropped = adapters[0].dropout(inputs) if adapters[0].dropout else None
    return linear_map(inputs, Factors(weights, bias, a, b, dropped), activation)


def _joined_b(layers: Sequence[_Layer]) -> Tensor:
    """Returns the adapters' scaled B along a diagonal, as (sum of out_features, sum of ranks)."""
    like = next(layer.low_rank.b for layer in layers if layer.low_rank)
    blocks = [
        layer.low_rank.b * layer.low_rank.scaling if layer.low_rank else like.new_zeros(layer.weight.shape[0], 0)
        for layer in layers
    ]
    return blocks[0] if len(blocks) == 1 else torch.block_diag(*blocks)


def _concatenated(tensors: list[Tensor]) -> Tensor:
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors)
