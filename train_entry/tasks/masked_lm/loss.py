"""The vocabulary's projection and the cross entropy in one, for training on CPU.

The logits are a step's largest tensor, and torch's own loss makes three more of their size. Here there is one, in
blocks that fit the processor's cache, and the projection's gradient is added straight to the step's.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

_BLOCK = 1024


@dataclass(frozen=True)
class Unprojected:
    """Stands for the logits `projection(features)`."""

    features: Tensor
    projection: nn.Linear

    def cross_entropy_sum(self, labels: Tensor) -> Tensor:
        loss: Tensor = _CrossEntropy.apply(self.features, self.projection.weight, self.projection.bias, labels)
        return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        blocks, peaks, sums = [], [], []
        for weights, biases in zip(weight.split(_BLOCK), bias.split(_BLOCK), strict=True):
            logits = torch.addmm(biases, features, weights.T)
            peaks.append(logits.amax(1, keepdim=True))
            blocks.append(logits.sub_(peaks[-1]).exp_())
            sums.append(blocks[-1].sum(1, keepdim=True))
        normalizers = (torch.stack(peaks) + torch.stack(sums).log()).logsumexp(0)
        to_probabilities = (torch.stack(peaks) - normalizers).exp()
        context.save_for_backward(features, weight, bias, labels, to_probabilities, *blocks)
        return (normalizers[:, 0] - (features * weight[labels]).sum(1) - bias[labels]).sum()

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, None, Tensor, None]:
        features, weight, bias, labels, to_probabilities, *blocks = context.saved_tensors
        (factor,) = gradients
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        for_features, for_bias = weight[labels] * -factor, torch.empty_like(bias)
        for number, (block, scale) in enumerate(zip(blocks, to_probabilities * factor, strict=True)):
            own = slice(number * _BLOCK, (number + 1) * _BLOCK)
            for_features.addmm_(block.mul_(scale), weight[own])
            torch.sum(block, 0, out=for_bias[own])
            if weight.requires_grad:
                weight.grad[own].addmm_(block.T, features)
        if weight.requires_grad:
            weight.grad.index_add_(0, labels, features * -factor)
        return for_features, None, for_bias.index_add_(0, labels, -factor.expand(len(labels))), None
