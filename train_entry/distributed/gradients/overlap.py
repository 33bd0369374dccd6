"""Starts each bucket's collective while the backward pass still works on the earlier layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator

from train_entry.distributed.gradients.buffer import GradientBuffer
from train_entry.distributed.ranks import Pending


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
