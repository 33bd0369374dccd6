"""The gradients of a step, in one flat buffer that is reduced, checked and clipped once.

`DistributedDataParallel` regroups its buckets after the first step. From three ranks up that changes the order
of the sums, so a resumed run would not equal an unbroken one. This layout never changes, and it needs no special
case for a process with no micro-batch or for a parameter that a batch does not use.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from train_entry.distributed.ranks import Ranks

_ALIGNMENT = 16
# CUDA's `dot` takes fewer than 2**31 values.
_MOST_VALUES_IN_A_DOT = 2**30


class GradientBuffer:
    """Holds the parameters' `grad` tensors as views of one buffer for each device and dtype.

    All sums have 32 bits or more. So a 16-bit weight's own `grad` holds only one micro-batch, and at last the result.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], terms: int) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = {}
        for parameter in parameters:
            sum_dtype = torch.promote_types(parameter.dtype, torch.float32)
            groups.setdefault((parameter.device, sum_dtype), []).append(parameter)
        self._buffers: list[Tensor] = []
        self._values: list[Tensor] = []
        self._grads: list[tuple[nn.Parameter, Tensor]] = []
        self._narrow_grads: list[tuple[Tensor, Tensor]] = []
        """Each 16-bit gradient, with its sum."""
        for (device, dtype), group in groups.items():
            sizes = [math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT for parameter in group]
            buffer = torch.zeros(sum(sizes) + terms, device=device, dtype=dtype)
            self._buffers.append(buffer)
            self._values.append(buffer[: sum(sizes)])
            for parameter, part in zip(group, self._values[-1].split(sizes), strict=True):
                grad = total = part[: parameter.numel()].view_as(parameter)
                if parameter.dtype != dtype:
                    grad = torch.zeros_like(parameter)
                    self._narrow_grads.append((grad, total))
                self._grads.append((parameter, grad))
        self.loss_sums = self._buffers[0][len(self._values[0]) :]
        """Each loss term's sum. It lies behind the gradients, and so travels in the same reduction."""

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for grad, _ in self._narrow_grads:
            grad.zero_()
        for parameter, grad in self._grads:
            if parameter.grad is not grad:
                parameter.grad = grad

    def after_micro_batch(self) -> None:
        """Adds the 16-bit gradients to their sums. Autograd adds the others itself."""
        for grad, total in self._narrow_grads:
            total.add_(grad)
            grad.zero_()

    def before_optimizer_step(self) -> None:
        """Gives the 16-bit weights their sums, rounded once."""
        for grad, total in self._narrow_grads:
            grad.copy_(total)

    def all_reduce(self, ranks: Ranks) -> None:
        for buffer in self._buffers:
            ranks.all_reduce(buffer)

    def norm(self) -> float:
        """Returns the L2 norm of all the gradients together."""
        chunks = [chunk for values in self._values for chunk in values.split(_MOST_VALUES_IN_A_DOT)]
        squares = sum(float(chunk.dot(chunk)) for chunk in chunks)
        if math.isinf(squares):  # large finite gradients overflow when squared in 32 bits
            return math.hypot(*(float(torch.linalg.vector_norm(chunk, dtype=torch.float64)) for chunk in chunks))
        return math.sqrt(squares)

    def scale(self, factor: float) -> None:
        if factor != 1:
            for values in self._values:
                values.mul_(factor)

    def clamp(self, limit: float) -> None:
        for values in self._values:
            values.clamp_(-limit, limit)
