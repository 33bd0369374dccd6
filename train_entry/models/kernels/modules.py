"""Gives a model's modules the kernels in place of their own `forward`, and packs the weights that stay as they are."""

import collections
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels import products
from train_entry.models.kernels.dropout import dropout
from train_entry.models.kernels.gated_mlp import GATED_MLPS, gated_mlp
from train_entry.models.kernels.norms import OFFSET_RMS_NORMS, RMS_NORMS, offset_rms_norm, rms_norm
from train_entry.models.kernels.projections import is_linear, linear
from train_entry.models.kernels.rotary_attention import ROTARY_ATTENTIONS, rotary_attention

_FEWEST_PACKED_ROWS = 16
"""A weight is packed if oneDNN takes its product with so few rows."""
_Kernel = Callable[..., Any]
"""Takes a module and its inputs. Returns its output, or None to leave that to the module."""


def use_kernels(model: nn.Module, fast_path: FastPath) -> None:
    """Gives the model's modules their kernels. A module whose `forward` a task has replaced keeps that."""
    for module in model.modules():
        if (kernel := _kernel_for(module)) and "forward" not in vars(module):
            wrap_forward(module, functools.partial(_forward, kernel, module, fast_path), is_skippable=True)


def pack_weights(model: nn.Module, dtype: torch.dtype) -> None:
    """Replaces the weights of linear layers by packed ones, where the CPU multiplies in `dtype` with oneDNN.

    The model must have its kernels, and read these weights only by calling their layers. It can no longer be saved.
    A weight that an embedding shares is left, since a packed one would be a second copy.
    """
    uses = collections.Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    for name, module in model.named_modules():
        if type(module) is not nn.Linear or uses[id(module.weight)] > 1 or "lora_" in name:
            continue
        if products.uses_onednn(module.weight, dtype, _FEWEST_PACKED_ROWS):
            module.weight = nn.Parameter(products.packed(module.weight.to(dtype)), requires_grad=False)


def _kernel_for(module: nn.Module) -> _Kernel | None:
    kind = type(module)
    if is_linear(module):
        return linear
    if kind is nn.Dropout:
        return _dropout
    return _OF_TRANSFORMERS.get(kind.__name__) if kind.__module__.startswith("transformers.") else None


def _forward(
    kernel: _Kernel, module: nn.Module, fast_path: FastPath, stock: Callable[..., Any], *inputs: Any, **keywords: Any
) -> Any:
    takes_inputs = kernel is rotary_attention or (len(inputs) == 1 and not keywords)
    is_wanted = fast_path.is_on and takes_inputs and not (torch.compiler.is_compiling() or torch.jit.is_tracing())
    output = kernel(module, *inputs, **keywords) if is_wanted else None
    return stock(*inputs, **keywords) if output is None else output


def _dropout(module: Any, values: Tensor) -> Tensor | None:
    return None if module.inplace or module.p == 1 else dropout(values, module)


def _tanh_gelu(module: Any, values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")


_OF_TRANSFORMERS: dict[str, _Kernel] = {
    "NewGELUActivation": _tanh_gelu,
    **dict.fromkeys(RMS_NORMS, rms_norm),
    **dict.fromkeys(OFFSET_RMS_NORMS, offset_rms_norm),
    **dict.fromkeys(GATED_MLPS, gated_mlp),
    **dict.fromkeys(ROTARY_ATTENTIONS, rotary_attention),
}
