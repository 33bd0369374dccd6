"""Gives a model's modules the kernels in place of their own `forward`."""

import functools
from collections.abc import Callable, Collection
from typing import Any

from torch import Tensor, nn
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_traced, wrap_forward
from train_entry.models.adaptations import FastPath
from train_entry.models.kernels.dropout import dropout
from train_entry.models.kernels.gated_mlp import GATED_MLPS, gated_mlp
from train_entry.models.kernels.norms import OFFSET_RMS_NORMS, RMS_NORMS, offset_rms_norm, rms_norm
from train_entry.models.kernels.projections import is_linear, linear
from train_entry.models.kernels.rotary_attention import ROTARY_ATTENTIONS, rotary_attention
from train_entry.models.lora.dora import dora_linear, is_dora
from train_entry.models.lora.experts import use_low_rank_experts

_Kernel = Callable[..., Any]
"""Takes a module and its inputs. Returns its output, or None to leave that to the module."""
_LAST_NORMS = ("norm", "final_layer_norm")


def use_kernels(model: nn.Module, fast_path: FastPath) -> None:
    """Gives the model's modules their kernels. A module whose `forward` a task has replaced keeps that."""
    # A norm's kernel keeps its output, so nothing may change that in place. Mixtral does, to add noise for its
    # routers, and a task may do so with the last states.
    adds_noise = any(getattr(module, "jitter_noise", 0) for module in model.modules())
    for name, module in model.named_modules():
        kernel = _kernel_for(module)
        if kernel in (rms_norm, offset_rms_norm) and (adds_noise or name.rpartition(".")[2] in _LAST_NORMS):
            continue
        if kernel and "forward" not in vars(module):
            wrap_forward(module, functools.partial(_forward, kernel, module, fast_path), is_skippable=True)
    use_low_rank_experts(model, fast_path)


def _kernel_for(module: nn.Module) -> _Kernel | None:
    kind = type(module)
    if is_linear(module):
        return dora_linear if is_dora(module) else linear
    if kind is nn.Dropout:
        return _dropout
    of_transformers: list[tuple[Collection[str], _Kernel]] = [
        (RMS_NORMS, rms_norm),
        (OFFSET_RMS_NORMS, offset_rms_norm),
        (GATED_MLPS, gated_mlp),
        (ROTARY_ATTENTIONS, rotary_attention),
        ({"NewGELUActivation"}, _tanh_gelu),
    ]
    is_stock = kind.__module__.startswith("transformers.")
    return next((kernel for names, kernel in of_transformers if is_stock and kind.__name__ in names), None)


def _forward(
    kernel: _Kernel, module: nn.Module, fast_path: FastPath, stock: Callable[..., Any], *inputs: Any, **keywords: Any
) -> Any:
    takes_inputs = kernel is rotary_attention or (len(inputs) == 1 and not keywords)
    output = kernel(module, *inputs, **keywords) if fast_path.is_on and takes_inputs and not is_traced() else None
    return stock(*inputs, **keywords) if output is None else output


def _dropout(module: Any, values: Tensor) -> Tensor | None:
    return None if module.inplace or module.p == 1 else dropout(values, module)


def _tanh_gelu(module: Any, values: Tensor) -> Tensor:
    return functional.gelu(values, approximate="tanh")
