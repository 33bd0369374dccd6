"""Sums the gradients of a step's micro-batches over the ranks."""

from collections.abc import Callable, Collection, Sequence

import torch

from train_entry.distributed.gradients.buffer import GradientBuffer
from train_entry.distributed.gradients.overlap import BucketOverlap
from train_entry.distributed.ranks import Ranks


class AllReduce:
    """Each rank sums its own micro-batches, and an all-reduce adds those sums. The order depends on the rank count.

    It uses the buffer's last scalar to count the ranks on which a gradient came too late for its bucket.
    """

    def __init__(self, buffer: GradientBuffer, ranks: Ranks, micro_batches: int) -> None:
        self.own_micro_batches: Sequence[int] = ranks.own_indices(micro_batches)
        self._buffer = buffer
        self._ranks = ranks
        self._overlap = None
        if ranks.world_size > 1 and len(buffer.buckets) > 1:
            self._overlap = BucketOverlap(buffer, lambda index: ranks.start_all_reduce(buffer.buckets[index].values))

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        """Calls `forward_backward` for each of `numbers`, which are this rank's micro-batches that are not empty."""
        self._buffer.clear()
        for count, number in enumerate(numbers, start=1):
            if self._overlap and count == len(numbers):
                with self._overlap.backward_pass(is_last=True):
                    forward_backward(number)
            else:
                forward_backward(number)
                for gradient in self._buffer.gradients:
                    gradient.add_to_total()

    def finish(self) -> None:
        """Leaves the sums over all ranks in the buffer."""
        if self._overlap is None:
            for bucket in self._buffer.buckets:
                self._ranks.all_reduce(bucket.values)
            return
        is_late = [gradient.has_repeated for gradient in self._buffer.gradients]
        self._buffer.scalars[-1] = any(is_late)
        for pending in self._overlap.start_remaining():
            pending.wait()
        if self._buffer.scalars[-1]:
            self._add_late_gradients(is_late)
        self._buffer.attach()

    def close(self) -> None:
        if self._overlap:
            self._overlap.close()

    def _add_late_gradients(self, is_late: list[bool]) -> None:
        on_any_rank = self._ranks.all_reduce_numbers(is_late)
        for gradient, here, anywhere in zip(self._buffer.gradients, is_late, on_any_rank, strict=True):
            if anywhere:
                late = torch.zeros_like(gradient.total)
                if here and gradient.parameter.grad is not None:
                    late.add_(gradient.parameter.grad)
                self._ranks.all_reduce(late)
                gradient.total.add_(late)
