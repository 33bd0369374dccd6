"""The projection to the vocabulary fused with the cross entropy, for training on CPU.

The logits are a step's largest tensor, and torch's own loss makes three more of their size. Here there is one, in
blocks that fit the processor's cache, and the projection's gradient is added straight to its `.grad`.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

BLOCK_SIZE = 1024
"""The number of vocabulary entries whose logits are computed at once."""


@dataclass(frozen=True)
class LazyLogits:
    """The logits `projection(features)`, not yet computed. `features` is (masked tokens, hidden_size)."""

    features: Tensor
    projection: nn.Linear

    def cross_entropy_sum(self, labels: Tensor) -> Tensor:
        """Returns the cross entropy with the labels, (masked tokens,), summed over the tokens."""
        loss: Tensor = _CrossEntropy.apply(self.features, self.projection.weight, self.projection.bias, labels)
        return loss


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, features: Tensor, weight: Tensor, bias: Tensor, labels: Tensor) -> Tensor:
        blocks, maxima, sums = [], [], []
        for block_weight, block_bias in zip(weight.split(BLOCK_SIZE), bias.split(BLOCK_SIZE), strict=True):
            logits = torch.addmm(block_bias, features, block_weight.T)
            maxima.append(logits.amax(1, keepdim=True))
            blocks.append(logits.sub_(maxima[-1]).exp_())
            sums.append(blocks[-1].sum(1, keepdim=True))
        log_normalizers = (torch.stack(maxima) + torch.stack(sums).log()).logsumexp(0)
        block_scales = (torch.stack(maxima) - log_normalizers).exp()
        ctx.save_for_backward(features, weight, bias, labels, block_scales, *blocks)
        return (log_normalizers[:, 0] - (features * weight[labels]).sum(1) - bias[labels]).sum()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, Tensor, None]:
        features, weight, bias, labels, block_scales, *blocks = ctx.saved_tensors
        (grad_loss,) = grad_outputs
        if weight.requires_grad and weight.grad is None:
            weight.grad = torch.zeros_like(weight)
        grad_features, grad_bias = weight[labels] * -grad_loss, torch.empty_like(bias)
        # A block times its scale is its probabilities times `grad_loss`. The scale goes on the products' other
        # factors, which are smaller, and the labels' terms are added apart.
        for number, (block, scale) in enumerate(zip(blocks, block_scales * grad_loss, strict=True)):
            rows = slice(number * BLOCK_SIZE, (number + 1) * BLOCK_SIZE)
            grad_features.addcmul_(block @ weight[rows], scale)
            torch.mv(block.T, scale[:, 0], out=grad_bias[rows])
            if weight.requires_grad:
                weight.grad[rows].addmm_(block.T, features * scale)
        if weight.requires_grad:
            weight.grad.index_add_(0, labels, features * -grad_loss)
        return grad_features, None, grad_bias.index_add_(0, labels, -grad_loss.expand(len(labels))), None
