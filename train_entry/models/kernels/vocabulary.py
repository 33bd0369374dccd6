"""The layers that have a row for each token of the vocabulary, whose gradients are too large to copy cheaply."""

from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.distributed.forward_wrapping import is_watched
from train_entry.models.kernels import products
from train_entry.models.kernels.onednn import uses_onednn

_VOCABULARY_BLOCK = 1024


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


def embedded(table: nn.Module, ids: Tensor) -> Tensor:
    """Returns `table(ids)`. On CPU its gradient has only the rows of these ids, each with the bits of the dense one."""
    if type(table) is not nn.Embedding or table.weight.grad is None or not ids.is_cpu or is_watched(table):
        output: Tensor = table(ids)
        return output
    distinct, places = ids.unique(return_inverse=True)
    return functional.embedding(places, functional.embedding(distinct, table.weight, table.padding_idx, sparse=True))


class _BlockedLinear(torch.autograd.Function):
    """x W' + bias for a W of very many rows, in blocks that fit the processor's cache."""

    @staticmethod
    def forward(ctx: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None, adds_to_grad: bool) -> Tensor:
        ctx.save_for_backward(inputs, weight)
        ctx.adds_to_grad = adds_to_grad
        if weight.is_mkldnn or uses_onednn(inputs, inputs.dtype, len(weight)):  # which makes its own blocks
            return products.multiply(inputs, [weight], bias)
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
            products.weight_gradient(grad, inputs, added=weight.grad)
        elif weight_trains:
            grad_weight = products.weight_gradient(grad, inputs)
        grad_bias = grad.new_ones(len(grad)) @ grad if bias_trains else None  # faster than `sum`
        return products.input_gradient(grad, [weight]), grad_weight, grad_bias, None
