"""Faster forward passes for a language model's dropout, RMS norms, LoRA layers and head.

Each makes fewer passes over the activations than the module's own, which still serves in the cases that it declines.
The norms and the LoRA layers serve every device and precision. The others gain only on CPU, in fp32.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import autocast_type
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.models.adaptations import FastPath
from train_entry.models.dropout import dropout

_RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Phi3", "SmolLM3")}
_RMS_NORMS |= {"T5LayerNorm", "MT5LayerNorm"}
_VOCABULARY_BLOCK = 1024
_Kernel = Callable[[Tensor, Any], Tensor | None]
"""Computes a module's output from its input, or returns None to leave that to the module."""


def use_training_kernels(model: nn.Module, fast_path: FastPath, only_lora: bool = False) -> None:
    """Gives the model's modules the faster passes. A module whose `forward` a task has replaced keeps that."""
    for module in model.modules():
        if (kernel := _kernel_for(module)) and (kernel is _lora or not only_lora) and "forward" not in vars(module):
            wrap_forward(module, functools.partial(_forward, kernel, module, fast_path))


def project(projection: nn.Module, features: Tensor, adds_to_grad: bool = False) -> Tensor:
    """Returns `projection(features)` for a projection to the vocabulary, and features of (rows, hidden_size).

    With `adds_to_grad`, the backward pass may add straight to the weight's `grad`, with no temporary of that size.
    """
    is_plain = type(projection) is nn.Linear and projection.weight.is_cpu and not torch.is_autocast_enabled("cpu")
    if is_plain and features.is_cpu and features.dtype == projection.weight.dtype == torch.float32:
        logits: Tensor = _BlockedLinear.apply(features, projection.weight, projection.bias, adds_to_grad)
    else:
        logits = projection(features)
    return logits


def _kernel_for(module: Any) -> _Kernel | None:
    kind = type(module)
    if kind is nn.Dropout:
        return _dropout
    if kind.__name__ in _RMS_NORMS and kind.__module__.startswith("transformers."):
        return _rms_norm
    if (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear"):
        base = module.base_layer
        is_frozen = type(base) is nn.Linear and not any(weight.requires_grad for weight in base.parameters())
        is_plain = len(module.lora_A) == 1 and not module.lora_variant and not any(module.lora_bias.values())
        return _lora if is_frozen and is_plain else None
    return None


def _forward(
    kernel: _Kernel, module: nn.Module, fast_path: FastPath, stock: Callable[[Tensor], Any], values: Tensor
) -> Any:
    # The check of the fast path takes gradients in eval mode, which has no dropout.
    has_gradients = module.training or torch.is_grad_enabled()
    # In 16 bits, an adapter must be scored with the rounding that it was trained with.
    is_wanted = fast_path.is_on and (has_gradients or (kernel is _lora and autocast_type(values)))
    output = kernel(values, module) if is_wanted and not torch.compiler.is_compiling() else None
    return stock(values) if output is None else output


def _dropout(values: Tensor, module: Any) -> Tensor | None:
    # In 16 bits, the mask would round the factor that makes up for the dropped values.
    return dropout(values, module) if values.dtype == torch.float32 else None


def _rms_norm(values: Tensor, module: Any) -> Tensor | None:
    weight, epsilon = module.weight, module.variance_epsilon
    if values.dtype != weight.dtype:
        return None
    if values.is_cpu and values.dtype == torch.float32:  # where torch has no fused kernel
        output: Tensor = _RMSNorm.apply(values, weight, epsilon)
        return output
    # CUDA's autocast would turn a 16-bit model's activations into 32-bit ones. The kernel adds in 32 bits anyway.
    with torch.autocast("cuda", enabled=False):
        return nn.functional.rms_norm(values, weight.shape, weight, epsilon)


def _lora(values: Tensor, module: Any) -> Tensor | None:
    (name,), base = module.lora_A, module.base_layer
    if dtype := autocast_type(values):
        values = values.to(dtype)
    elif not values.dtype == base.weight.dtype == torch.float32:  # the adapter has more bits than its base
        return None
    if module.disable_adapters or module.merged:
        return None
    inputs = values.flatten(0, -2)
    weights = base.weight, base.bias, module.lora_A[name].weight, module.lora_B[name].weight
    adapter_inputs = module.lora_dropout[name](inputs)
    output: Tensor = _LoRA.apply(
        inputs, None if adapter_inputs is inputs else adapter_inputs, *weights, module.scaling[name]
    )
    return output.unflatten(0, values.shape[:-1])


class _BlockedLinear(torch.autograd.Function):
    """x W' + bias for a W of very many rows, in blocks that fit the processor's cache."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, adds_to_grad: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.adds_to_grad = adds_to_grad
        output = inputs.new_empty(len(inputs), len(weight))
        for start in range(0, len(weight), _VOCABULARY_BLOCK):
            rows = slice(start, start + _VOCABULARY_BLOCK)
            torch.mm(inputs, weight[rows].T, out=output[:, rows])
            if bias is not None:
                output[:, rows] += bias[rows]
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad,), (inputs, weight) = grad_outputs, ctx.saved_tensors
        _, weight_trains, bias_trains, _ = ctx.needs_input_grad
        grad_weight = None
        if weight_trains and ctx.adds_to_grad and weight.grad is not None:
            weight.grad.addmm_(grad.T, inputs)
        elif weight_trains:
            grad_weight = grad.T @ inputs
        grad_bias = grad.new_ones(len(grad)) @ grad if bias_trains else None  # faster than `sum`
        return grad @ weight, grad_weight, grad_bias, None


class _RMSNorm(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, weight: Tensor, epsilon: float) -> Tensor:
        squares = torch.linalg.vector_norm(values, dim=-1, keepdim=True).square_()
        scale = squares.div_(values.shape[-1]).add_(epsilon).rsqrt_()
        normalized = values * scale
        ctx.save_for_backward(normalized, scale, weight)
        return normalized * weight

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, Tensor | None, None]:
        (grad,) = grad_outputs
        normalized, scale, weight = ctx.saved_tensors
        products = grad * normalized
        grad_weight = products.flatten(0, -2).sum(0) if ctx.needs_input_grad[1] else None
        along_input = (products @ weight).unsqueeze(-1)
        grad_values = torch.mul(grad, weight, out=products).addcmul_(normalized, along_input, value=-1 / len(weight))
        return grad_values.mul_(scale), grad_weight, None


class _LoRA(torch.autograd.Function):
    """x W' + bias + scaling (x A') B', with the adapter's term added in place. `dropped` is its x after dropout.

    It computes in the type of x. Autograd gives the gradients of A and B their own.
    """

    @staticmethod
    def forward(
        ctx: Any,
        inputs: Tensor,
        dropped: Tensor | None,
        weight: Tensor,
        bias: Tensor | None,
        a: Tensor,
        b: Tensor,
        scaling: float,
    ) -> Tensor:
        ctx.has_dropout, ctx.scaling = dropped is not None, scaling
        adapter_inputs = inputs if dropped is None else dropped
        a, b = a.to(inputs.dtype), b.to(inputs.dtype)
        low_rank = (adapter_inputs @ a.T).mul_(scaling)
        # Autocast rounds a 32-bit W for the product. To keep that copy would take half of the base's memory again.
        ctx.save_for_backward(adapter_inputs, low_rank, weight, a, b)
        if inputs.dtype == torch.float32:
            return nn.functional.linear(inputs, weight, bias).addmm_(low_rank, b.T)
        # A small term would vanish if it were added to the rounded x W'. This way their sum is rounded once.
        output = (low_rank @ b.T).addmm_(inputs, weight.to(inputs.dtype).T)
        return output if bias is None else output.add_(bias)

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        grad = grad_outputs[0].contiguous()
        adapter_inputs, low_rank, weight, a, b = ctx.saved_tensors
        grad_low_rank = (grad @ b).mul_(ctx.scaling)
        grad_inputs = grad_dropped = None
        if ctx.needs_input_grad[0]:
            grad_inputs = grad @ weight.to(grad.dtype)
            if ctx.has_dropout:
                grad_dropped = grad_low_rank @ a
            else:
                grad_inputs.addmm_(grad_low_rank, a)
        return grad_inputs, grad_dropped, None, None, grad_low_rank.T @ adapter_inputs, (low_rank.T @ grad).T, None
