"""Gradients that are computed during the forward pass, part by part, so that only one part's graph is in memory."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class EarlyGradients:
    """Sums the gradients of some parameters over the parts of a loss, and hands them to the loop's backward pass.

    So each parameter still gets one gradient in a micro-batch, which the reductions rely on.
    """

    def __init__(self, parameters: Sequence[Tensor]) -> None:
        self._parameters = parameters
        self._sums: list[Tensor | None] = [None] * len(parameters)

    def add(self, loss: Tensor, inputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Runs one part's backward pass. Returns the gradients of `inputs`, which belong to this part alone."""
        with torch.autocast(loss.device.type, enabled=False):
            gradients = torch.autograd.grad(loss, [*inputs, *self._parameters], allow_unused=True)
        for index, gradient in enumerate(gradients[len(inputs) :]):
            if gradient is not None:
                total = self._sums[index]
                self._sums[index] = gradient if total is None else total.add_(gradient)
        return gradients[: len(inputs)]

    def attach(self, value: Tensor, inputs: Sequence[Tensor] = (), input_gradients: Sequence[Tensor] = ()) -> Tensor:
        """Returns `value` as a tensor whose backward pass gives the summed gradients, and those of `inputs`.

        `value` is a scalar. If there are no parameters, it may instead have one number for each row of the inputs.
        """
        attached: Tensor = _WithGradients.apply(value, [*input_gradients, *self._sums], *inputs, *self._parameters)
        return attached


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor, gradients: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return value.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (grad,) = grad_outputs
        factor = grad[:, None] if grad.dim() else grad
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second pass must fail
        return None, None, *(each if each is None else each.mul_(factor.to(each.device)) for each in gradients)
