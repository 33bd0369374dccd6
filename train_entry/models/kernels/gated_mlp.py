"""The gated MLP, such as SwiGLU, with its gate and its up projection as one product."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_watched
from train_entry.models.kernels.projections import after_activation, joined, packed_product

_FAMILIES = ("Cohere", "Gemma", "Gemma2", "Gemma3", "Granite", "Llama", "Ministral3", "Mistral", "Olmo2", "Olmo3")
GATED_MLPS = {f"{family}MLP" for family in (*_FAMILIES, "Qwen2", "Qwen3", "Qwen3Moe", "Qwen3_5", "SmolLM3")}


class _Gate(NamedTuple):
    """function(gate) * up, for the two side by side."""

    function: Callable[[Tensor], Tensor]
    derivative: Callable[..., Tensor]
    """Takes the output's gradient and the input, and writes to `grad_input`."""
    in_onednn: tuple[str, str]
    """The function's name and algorithm there."""

    def __call__(self, values: Tensor) -> Tensor:
        gate, up = values.chunk(2, -1)
        return self.function(gate).mul_(up)

    def with_backward(self, values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        gate, up = values.chunk(2, -1)
        activated = self.function(gate)

        def backward(grad: Tensor) -> Tensor:
            grad_gate, grad_up = (grad_values := values.new_empty(values.shape)).chunk(2, -1)
            torch.mul(grad, activated, out=grad_up)
            self.derivative(grad.mul_(up), gate, grad_input=grad_gate)
            return grad_values

        return activated * up, backward


_SILU = _Gate(functional.silu, torch.ops.aten.silu_backward.grad_input, ("swish", ""))
_TANH_GELU = _Gate(
    functools.partial(functional.gelu, approximate="tanh"),
    functools.partial(torch.ops.aten.gelu_backward.grad_input, approximate="tanh"),
    ("gelu", "tanh"),
)
_ACTIVATIONS = {"SiLU": _SILU, "SiLUActivation": _SILU, "GELUTanh": _TANH_GELU}


def gated_mlp(module: Any, values: Tensor) -> Any:
    """Returns the output of one of `GATED_MLPS`, or None if it has another activation."""
    activation = _ACTIVATIONS.get(type(module.act_fn).__name__)
    if activation is None or is_watched(module.act_fn):
        return None
    projections = module.gate_proj, module.up_proj
    gated = None if any(map(is_watched, projections)) else packed_product(projections, values, activation.in_onednn)
    if gated is not None:
        return module.down_proj(gated)
    gate_and_up = joined(projections, values)
    output = after_activation(module.down_proj, activation, gate_and_up)
    return module.down_proj(activation(gate_and_up)) if output is None else output
