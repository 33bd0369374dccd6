"""The RMS norm of the Llama family, Gemma and T5, in fewer passes over the activations than transformers makes."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_watched
from train_entry.errors import InputError

_FAMILIES = ("Granite", "Llama", "Ministral3", "Mistral", "Mixtral", "Olmo2", "Olmo3", "Phi3", "SmolLM3")
RMS_NORMS = {f"{family}RMSNorm" for family in (*_FAMILIES, "Qwen2", "Qwen3", "Qwen3Moe")}
RMS_NORMS |= {"T5LayerNorm", "MT5LayerNorm"}
OFFSET_RMS_NORMS = {f"{family}RMSNorm" for family in ("Gemma", "Gemma2", "Gemma3", "Qwen3_5")}
"""The classes that multiply by one plus their weight."""


def rms_norm(module: Any, values: Tensor) -> Tensor | None:
    """Returns the output of one of `RMS_NORMS`. With mixed types, each family rounds in a way of its own."""
    is_plain = values.dtype == module.weight.dtype
    return _normalized(module, values, module.weight, module.variance_epsilon) if is_plain else None


def offset_rms_norm(module: Any, values: Tensor) -> Tensor:
    """Returns the output of one of `OFFSET_RMS_NORMS`. In 16 bits, adding one would round the weight away."""
    return _normalized(module, values.float(), module.weight.float() + 1, module.eps).to(values.dtype)


def _normalized(module: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    if not values.is_cpu:
        # CUDA's autocast would turn a 16-bit model's activations into 32-bit ones. The kernel adds in 32 bits anyway.
        with torch.autocast("cuda", enabled=False):
            return functional.rms_norm(values, weight.shape, weight, epsilon)
    if not torch.is_grad_enabled():
        return _forward(values, weight, epsilon)[0]
    # The output would not give the input back if a hook changed it in place, or with a weight near zero.
    if is_watched(module) or weight.detach().abs().min() < torch.finfo(weight.dtype).tiny ** 0.25:
        return functional.rms_norm(values, weight.shape, weight, epsilon)
    output: Tensor = _RMSNorm.apply(values, weight, epsilon)
    return output


def _forward(values: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """Returns the output, and the factor that normalized each row, (..., 1). It computes in 32 bits or more."""
    wide = values.to(torch.promote_types(values.dtype, torch.float32))
    norm = torch.linalg.vector_norm(wide, dim=-1, keepdim=True)
    scale = torch.full_like(norm, epsilon).addcmul_(norm, norm, value=1 / weight.shape[0]).rsqrt_()
    return (wide * scale).mul_(weight.to(wide.dtype)).to(values.dtype), scale


class _RMSNorm(torch.autograd.Function):
    """The norm on CPU, where torch has no fused kernel.

    It keeps its output, as the layer behind it does anyway, and not its input. The backward pass divides by the weight.
    """

    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        output, scale = _forward(values, weight, epsilon)
        ctx.save_for_backward(output, scale, weight)
        ctx.output_version = output._version
        return output

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor | None, None]:
        output, scale, weight = ctx.saved_tensors
        if output._version > ctx.output_version:  # which autograd does not check in a recomputed layer
            raise InputError("A hook or the model changes the output of an RMS norm in place. Change a copy of it.")
        grad, output, weight = (each.to(scale.dtype) for each in (*grad_outputs, output, weight))
        products = grad * output
        grad_weight = products.reshape(-1, len(weight)).sum(0).div_(weight) if ctx.needs_input_grad[1] else None
        along_input = products.sum(-1, keepdim=True)
        grad_values = torch.mul(grad, weight.square(), out=products)
        grad_values.addcmul_(output, along_input, value=-1 / len(weight))
        return grad_values.mul_(weight.reciprocal()).mul_(scale), grad_weight, None
