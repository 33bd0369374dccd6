"""The gradients of a step, in one flat buffer that is cut into buckets for the reduction.

`DistributedDataParallel` regroups its buckets after the first step. From three ranks up that changes the order
of the sums, so a resumed run would not equal an unbroken one. This layout never changes, and it needs no special
case for a process with no micro-batch or for a parameter that a batch does not use.
"""

import bisect
import itertools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from train_entry.distributed.gradients.norm import exact_norm, sum_of_squares
from train_entry.distributed.ranks import Ranks

BUCKET_BYTES = 16 << 20
_ALIGNMENT = 16


@dataclass(frozen=True)
class Gradient:
    """A parameter with its part of the buffer."""

    parameter: nn.Parameter
    grad: Tensor
    """The tensor that autograd adds to. It is `total` itself, unless the parameter has 16 bits."""
    total: Tensor
    """The parameter's part of the buffer, in 32 bits or more."""

    @property
    def has_repeated(self) -> bool:
        """Whether the parameter got another gradient after `BucketOverlap` had detached it from the buffer."""
        return self.parameter.grad is not None and self.parameter.grad is not self.grad

    def add_to_total(self) -> None:
        """Moves a 16-bit gradient into its sum. Autograd adds the others itself."""
        if self.grad is not self.total:
            self.total.add_(self.grad)
            self.grad.zero_()


@dataclass(frozen=True)
class Bucket:
    """A range of the buffer that one collective reduces. Its length is a multiple of the number of ranks."""

    values: Tensor
    gradients: Sequence[int]
    """The positions in `GradientBuffer.gradients` of those that lie in this range, wholly or in part."""


class GradientBuffer:
    """Holds the parameters' `grad` tensors as views of one buffer for each device and dtype.

    All sums have 32 bits or more. So a 16-bit weight's own `grad` holds only one micro-batch, and at last the result.
    """

    def __init__(self, parameters: Iterable[nn.Parameter], scalars: int, world_size: int = 1) -> None:
        groups: dict[tuple[torch.device, torch.dtype], list[nn.Parameter]] = {}
        for parameter in parameters:
            sum_dtype = torch.promote_types(parameter.dtype, torch.float32)
            groups.setdefault((parameter.device, sum_dtype), []).append(parameter)
        self.gradients: list[Gradient] = []
        self.buckets: list[Bucket] = []
        """The buckets in the order in which a backward pass fills them, from the last parameter to the first."""
        self._buffers: list[Tensor] = []
        self._values: list[Tensor] = []
        for (device, dtype), group in groups.items():
            self._add_buffer(group, device, dtype, 0 if self._buffers else scalars, world_size)
        self.buckets.reverse()
        self.scalars = self._buffers[0][:scalars]
        """Numbers such as the losses' sums. They lie in the last bucket, and so need no collective of their own."""

    def clear(self) -> None:
        for buffer in self._buffers:
            buffer.zero_()
        for gradient in self.gradients:
            if gradient.grad is not gradient.total:
                gradient.grad.zero_()
        self.attach()

    def attach(self) -> None:
        """Makes each parameter's `grad` its place in the buffer, in case that was changed."""
        for gradient in self.gradients:
            if gradient.parameter.grad is not gradient.grad:
                gradient.parameter.grad = gradient.grad

    def norm(self, exact: bool = False) -> float:
        """Returns the L2 norm of all the gradients together. With `exact`, it has the bits of a sharded run's."""
        return exact_norm(self._values, Ranks()) if exact else math.sqrt(sum_of_squares(self._values))

    def finalise(self, factor: float, clip_value: float | None) -> None:
        """Scales and clips the sums, and gives the 16-bit weights theirs, rounded once."""
        for values in self._values:
            scale_and_clip(values, factor, clip_value)
        for gradient in self.gradients:
            if gradient.grad is not gradient.total:
                gradient.grad.copy_(gradient.total)

    def _add_buffer(
        self, group: list[nn.Parameter], device: torch.device, dtype: torch.dtype, scalars: int, world_size: int
    ) -> None:
        """Lays out the scalars and then the gradients. Only the padding at the end depends on the number of ranks."""
        sizes = [round_up(size, _ALIGNMENT) for size in (scalars, *(parameter.numel() for parameter in group))]
        starts = list(itertools.accumulate(sizes))
        buffer = torch.zeros(round_up(starts[-1], world_size), device=device, dtype=dtype)
        self._buffers.append(buffer)
        self._values.append(buffer[starts[0] : starts[-1]])

        first = len(self.gradients)
        for parameter, start in zip(group, starts, strict=False):
            total = buffer[start : start + parameter.numel()].view_as(parameter)
            grad = total if parameter.dtype == dtype else torch.zeros_like(parameter)
            self.gradients.append(Gradient(parameter, grad, total))

        bucket_size = round_up(BUCKET_BYTES // dtype.itemsize, world_size)
        for start in range(0, len(buffer), bucket_size):
            lowest = max(0, bisect.bisect_right(starts, start) - 1)
            beyond = min(len(group), bisect.bisect_left(starts, start + bucket_size))
            self.buckets.append(Bucket(buffer[start : start + bucket_size], range(first + lowest, first + beyond)))


def scale_and_clip(values: Tensor, factor: float, clip_value: float | None) -> None:
    if factor != 1:
        values.mul_(factor)
    if clip_value:
        values.clamp_(-clip_value, clip_value)


def round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
