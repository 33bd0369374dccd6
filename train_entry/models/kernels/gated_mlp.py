"""The gated MLP, such as SwiGLU, with its gate and its up projection as one product."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_watched
from train_entry.models.kernels.projections import joined, packed_product

_FAMILIES = ("Cohere", "Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Ministral3", "Mistral", "Olmo2", "Olmo3")
GATED_MLPS = {f"{family}MLP" for family in (*_FAMILIES, "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "SmolLM3")}


class _Activation(NamedTuple):
    forward: Callable[[Tensor], Tensor]
    backward: Callable[..., Tensor]
    """Takes the output's gradient and the input, and writes to `grad_input`."""
    in_onednn: tuple[str, str]
    """Its name and its algorithm there."""


_SILU = _Activation(functional.silu, torch.ops.aten.silu_backward.grad_input, ("swish", ""))
_TANH_GELU = _Activation(
    functools.partial(functional.gelu, approximate="tanh"),
    functools.partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    ("gelu", "tanh"),
)
_ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "GELUTanh": _TANH_GELU}


def gated_mlp(module: Any, values: Tensor) -> Tensor | None:
    """Returns the output of one of `GATED_MLPS`, or None if it has another activation."""
    activation = _ACTIVATIONS.get(type(module.act_fn).__name__)
    if activation is None or is_watched(module.act_fn):
        return None
    projections = module.gate_proj, module.up_proj
    gated = None if any(map(is_watched, projections)) else packed_product(projections, values, activation.in_onednn)
    if gated is None:
        gated = (_Gate.apply if torch.is_grad_enabled() else _gated)(joined(projections, values), activation)
    output: Tensor = module.down_proj(gated)
    return output


def _gated(gate_and_up: Tensor, activation: _Activation) -> Tensor:
    gate, up = gate_and_up.chunk(2, -1)
    return activation.forward(gate).mul_(up)


class _Gate(torch.autograd.Function):
    """activation(gate) * up. It keeps only its input, and writes both gradients side by side."""

    @staticmethod
    def forward(ctx: Any, gate_and_up: Tensor, activation: _Activation) -> Tensor:
        ctx.save_for_backward(gate_and_up)
        ctx.activation = activation
        return _gated(gate_and_up, activation)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None]:
        (grad,), (gate_and_up,) = grad_outputs, ctx.saved_tensors
        grad_input = torch.empty_like(gate_and_up)
        (gate, up), (grad_gate, grad_up) = gate_and_up.chunk(2, -1), grad_input.chunk(2, -1)
        activated = ctx.activation.forward(gate)
        torch.mul(grad, activated, out=grad_up)
        ctx.activation.backward(torch.mul(grad, up, out=activated), gate, grad_input=grad_gate)
        return grad_input, None
