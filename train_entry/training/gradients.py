"""A step's gradients: one flat buffer, reduced once, then checked and clipped once.

`DistributedDataParallel` regroups its buckets after the first step. From three ranks up that changes the order
of the sums, so a resumed run would not equal an unbroken one. This layout never changes, and it needs no special
case for a process with an empty slice or for a parameter that a batch does not use.
"""

import math
from collections.abc import Iterable

import torch
from torch import Tensor, nn

from train_entry.training.ranks import Ranks

_ALIGNMENT = 16


class Gradients:
    def __init__(self, parameters: Iterable[nn.Parameter], terms: int) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = {}
        for parameter in parameters:
            groups.setdefault((parameter.device, parameter.dtype), []).append(parameter)
        self._buffers: list[Tensor] = []
        self._values: list[Tensor] = []
        self._views: list[tuple[nn.Parameter, Tensor]] = []
        for (device, dtype), group in groups.items():
            sizes = [math.ceil(parameter.numel() / _ALIGNMENT) * _ALIGNMENT for parameter in group]
            buffer = torch.zeros(sum(sizes) + terms, device=device, dtype=dtype)
            self._buffers.append(buffer)
            self._values.append(buffer[: sum(sizes)])
            for parameter, part in zip(group, self._values[-1].split(sizes), strict=True):
                self._views.append((parameter, part[: parameter.numel()].view_as(parameter)))
        self.loss_sums = self._buffers[0][len(self._values[0]) :]
        """Each loss term's sum. It lies behind the gradients, and so travels in the same reduction."""

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for parameter, view in self._views:
            if parameter.grad is not view:
                parameter.grad = view

    def reduce(self, ranks: Ranks) -> None:
        for buffer in self._buffers:
            ranks.add_in_place(buffer)

    def norm(self) -> float:
        squares = sum(float(values.dot(values)) for values in self._values)
        if math.isinf(squares):  # large finite gradients overflow when squared in 32 bits
            return math.hypot(*(float(torch.linalg.vector_norm(v, dtype=torch.float64)) for v in self._values))
        return math.sqrt(squares)

    def scale(self, factor: float) -> None:
        for values in self._values if factor != 1 else ():
            values.mul_(factor)

    def clamp(self, limit: float) -> None:
        for values in self._values:
            values.clamp_(-limit, limit)
