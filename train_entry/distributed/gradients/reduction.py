"""Sums the gradients of a step's micro-batches over the ranks, beginning during the last backward pass."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Sequence

import torch

from train_entry.distributed.gradients.buffer import GradientBuffer
from train_entry.distributed.ranks import Pending, Ranks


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
                self._ranks.start_all_reduce(bucket.values).wait_on_stream()
            self._ranks.synchronize()
            return
        is_late = [gradient.has_repeated for gradient in self._buffer.gradients]
        self._buffer.scalars[-1].fill_(any(is_late))
        for pending in self._overlap.start_remaining():
            pending.wait_on_stream()
        self._ranks.synchronize()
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
                self._ranks.start_all_reduce(late).wait_on_stream()
                gradient.total.add_(late)
        self._ranks.synchronize()


class BucketOverlap:
    """Starts the buckets' collectives in their one fixed order, each as soon as its gradients are complete.

    A parameter that gets no gradient holds back its bucket, and those after it, until `start_remaining`. The last
    bucket always waits for that, since it holds the scalars.

    Under re-entrant checkpointing, a shared parameter gets several gradients in one pass. So a parameter is detached
    from the buffer after its first, and any later one collects in a `grad` of its own, where no collective reads.
    """

    def __init__(self, buffer: GradientBuffer, start: Callable[[int], Pending]) -> None:
        """`start` begins the collective of the bucket that has the given position in `buffer.buckets`."""
        self._buffer = buffer
        self._start = start
        self._pending: list[Pending] = []
        self._incomplete: set[int] = set()
        self._is_last_pass = False
        self._hooks = [
            gradient.parameter.register_post_accumulate_grad_hook(functools.partial(self._on_gradient, position))
            for position, gradient in enumerate(buffer.gradients)
        ]

    @contextlib.contextmanager
    def backward_pass(self, is_last: bool) -> Iterator[None]:
        """Wraps one micro-batch. Collectives start only in the last one before a reduction."""
        self._incomplete, self._is_last_pass = set(range(len(self._buffer.gradients))), is_last
        try:
            yield
            for position in self._incomplete:
                self._buffer.gradients[position].add_to_total()
        finally:
            self._incomplete = set()

    def start_remaining(self) -> list[Pending]:
        """Starts the collectives that are left, and returns all of this reduction in the order of the buckets."""
        while len(self._pending) < len(self._buffer.buckets):
            self._pending.append(self._start(len(self._pending)))
        pending, self._pending = self._pending, []
        return pending

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        del self._start  # whose owner holds this, so that the buffers would live until a garbage collection

    def _on_gradient(self, position: int, parameter: object) -> None:
        if position not in self._incomplete:
            return
        self._incomplete.remove(position)
        gradient, buckets = self._buffer.gradients[position], self._buffer.buckets
        gradient.add_to_total()
        gradient.parameter.grad = None
        while self._is_last_pass and (index := len(self._pending)) < len(buckets) - 1:
            if not self._incomplete.isdisjoint(buckets[index].gradients):
                break
            self._pending.append(self._start(index))
