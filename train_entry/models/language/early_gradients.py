"""A loss that is a sum over parts, each of which is differentiated at once, so that only one is in memory at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor


class EarlyGradients:
    """Sums the gradients of some weights over the parts of a loss, and hands them to the loop's backward pass.

    So each weight still gets one gradient in a micro-batch, which the reductions rely on.
    """

    def __init__(self, weights: Sequence[Tensor]) -> None:
        self._weights = weights
        self._sums: list[Tensor | None] = [None] * len(weights)

    def add(self, output: Tensor, grad_output: Tensor | None = None, inputs: Sequence[Tensor] = ()) -> Sequence[Tensor]:
        """Runs one part's backward pass. Returns the gradients of `inputs`, which belong to this part alone."""
        with torch.autocast(output.device.type, enabled=False):
            gradients = torch.autograd.grad(output, [*inputs, *self._weights], grad_output, allow_unused=True)
        for index, gradient in enumerate(gradients[len(inputs) :]):
            if gradient is not None:
                total = self._sums[index]
                self._sums[index] = gradient if total is None else total.add_(gradient)
        return gradients[: len(inputs)]

    def attach(self, loss: Tensor, inputs: Sequence[Tensor] = (), input_gradients: Sequence[Tensor] = ()) -> Tensor:
        """Returns `loss` as a tensor whose backward pass gives the summed gradients, and those of `inputs`."""
        attached: Tensor = _WithGradients.apply(loss, [*input_gradients, *self._sums], *inputs, *self._weights)
        return attached


class _WithGradients(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, loss: Tensor, gradients: list[Tensor | None], *tensors: Tensor) -> Tensor:
        ctx.gradients = gradients
        return loss.clone()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor | None, ...]:
        (factor,) = grad_outputs
        gradients = ctx.gradients
        del ctx.gradients  # they are scaled in place, so a second pass must fail
        return None, None, *(each if each is None else each.mul_(factor.to(each.device)) for each in gradients)
