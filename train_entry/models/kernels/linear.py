"""x W' + bias + (x A') B', which is a linear layer with an optional LoRA term, and its backward pass."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from train_entry.models.kernels import products
from train_entry.models.kernels.onednn import with_filler_rows


class Factors(NamedTuple):
    """What x is multiplied by. A and B have the type of x, and B includes the adapter's scaling."""

    weights: Sequence[Tensor]
    """The parts of W, one below the other."""
    bias: Tensor | None = None
    a: Tensor | None = None
    b: Tensor | None = None
    dropped: Tensor | None = None
    """The adapter's own x, if it has dropout."""


class Activation(Protocol):
    """A cheap function whose output is x. The backward pass computes that again, so only its input is kept."""

    def __call__(self, values: Tensor) -> Tensor: ...

    def with_backward(self, values: Tensor) -> tuple[Tensor, Callable[[Tensor], Tensor]]:
        """Returns x, and the function that turns the gradient of x into that of `values`."""


def linear_map(values: Tensor, factors: Factors, activation: Activation | None = None) -> Tensor:
    """Returns the output, (..., out_features), for x = `values` or `activation(values)`, and in the type of x."""
    if not torch.is_grad_enabled():
        return _forward(values, factors, activation)[0]
    output: Tensor = _Linear.apply(activation, values, *factors[1:], *factors.weights)
    return output


def _forward(values: Tensor, factors: Factors, activation: Activation | None) -> tuple[Tensor, Tensor | None]:
    """Returns the output, and x A'."""
    weights, bias, a, b, dropped = factors
    out_features = sum(weight.shape[0] for weight in weights)
    rows = with_filler_rows(activation(values) if activation else values, out_features)
    if a is None or b is None:
        low_rank, output = None, products.multiply(rows, weights, bias)
    else:
        low_rank = products.multiply(rows if dropped is None else with_filler_rows(dropped, out_features), [a])
        if rows.dtype.itemsize == 2:  # a small term would vanish if it were added to the rounded x W'
            output = products.multiply(rows, weights, bias, added=products.multiply(low_rank, [b]))
        else:
            output = products.multiply(low_rank, [b], added=products.multiply(rows, weights, bias))
    return output.resize_(*values.shape[:-1], out_features), low_rank


class _Linear(torch.autograd.Function):
    """The gradients have the type of x, and autograd gives those of the factors their own."""

    @staticmethod
    def forward(ctx: Any, activation: Activation | None, values: Tensor, *factors: Any) -> Tensor:
        bias, a, b, dropped, *weights = factors
        output, low_rank = _forward(values, Factors(weights, bias, a, b, dropped), activation)
        reads_values = activation or any(ctx.needs_input_grad[6:]) or (a is not None and dropped is None)
        ctx.save_for_backward(values if reads_values else None, low_rank, a, b, dropped, *weights)
        ctx.activation = activation
        return output

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        inputs, low_rank, a, b, dropped, *weights = ctx.saved_tensors
        _, needs_values, needs_bias, _, _, _, *needs_weights = ctx.needs_input_grad
        sizes, in_features = [weight.shape[0] for weight in weights], weights[0].shape[1]
        shape = *grad_outputs[0].shape[:-1], in_features
        inputs, through_activation = ctx.activation.with_backward(inputs) if ctx.activation else (inputs, None)
        grad = with_filler_rows(grad_outputs[0], in_features)
        rows: Any = inputs if inputs is None else with_filler_rows(inputs, sum(sizes))

        grad_rows = products.input_gradient(grad, weights) if needs_values else None
        grad_a = grad_b = grad_dropped = None
        if a is not None:
            adapters_rows = rows if dropped is None else with_filler_rows(dropped, sum(sizes))
            if torch.is_grad_enabled():  # a second derivative must know where x A' came from
                low_rank = adapters_rows @ a.T
            grad_low_rank = products.input_gradient(grad, [b])
            grad_a = products.weight_gradient(grad_low_rank, adapters_rows)
            grad_b = products.weight_gradient(low_rank, grad).T
            if needs_values and dropped is None:
                grad_rows = products.input_gradient(grad_low_rank, [a], added=grad_rows)
            elif needs_values:
                grad_dropped = _without_fillers(products.input_gradient(grad_low_rank, [a]), shape)
        grad_weights = products.weight_gradient(grad, rows).split(sizes) if any(needs_weights) else [None] * len(sizes)

        grad_values = grad_rows if grad_rows is None else _without_fillers(grad_rows, shape)
        if through_activation and needs_values:
            grad_values = through_activation(grad_values)
        return None, grad_values, grad.sum(0) if needs_bias else None, grad_a, grad_b, grad_dropped, *grad_weights


def _without_fillers(rows: Tensor, shape: tuple[int, ...]) -> Tensor:
    return rows if rows.shape == shape else rows[: math.prod(shape[:-1])].view(shape)
