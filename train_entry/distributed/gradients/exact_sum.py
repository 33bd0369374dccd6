"""Sums the micro-batches' gradients in one order, whatever the number of ranks. This is `train.exact`.

The micro-batches are added one by one within groups of four, and the groups' sums are added one by one:

    (((g0 + g1) + g2) + g3) + (((g4 + g5) + g6) + g7) + ...

These are ordinary floating-point sums, so they need no scale, and NaN and infinity pass through. Each rank owns a range
of every bucket. The step runs in rounds: each rank computes a whole group or one micro-batch, an all-to-all hands the
results to the owners, and they add them in that order. At the end, an all-gather gives every rank all the ranges.

A rank that takes whole groups sends a quarter as often. With one group for each rank, it sends what an all-reduce does.
"""

import math
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from train_entry.distributed.gradients.buffer import GradientBuffer
from train_entry.distributed.gradients.reduction import BucketOverlap
from train_entry.distributed.ranks import Pending, Ranks
from train_entry.errors import InputError

GROUP_SIZE = 4


def plan_rounds(micro_batches: int, world_size: int) -> list[list[range]]:
    """Returns the micro-batches that each rank computes in each round. A rank with none is left out of its round.

    Ranks take whole groups as long as that gives none of them more work than dealing out single micro-batches would.
    """
    rounds, start, size = [], 0, GROUP_SIZE
    while left := micro_batches - start:
        longest_with_groups = min(size, left) + math.ceil(max(0, left - size * world_size) / world_size)
        if longest_with_groups > math.ceil(left / world_size):
            size = 1
        end = min(micro_batches, start + size * world_size)
        rounds.append([range(first, min(first + size, end)) for first in range(start, end, size)])
        start = end
    return rounds


class ExactSum:
    """Does the work of `AllReduce`, with a result that has the same bits at any number of ranks."""

    def __init__(self, buffer: GradientBuffer, ranks: Ranks, micro_batches: int) -> None:
        self._buffer = buffer
        self._ranks = ranks
        self._rounds = plan_rounds(micro_batches, ranks.world_size)
        self.own_micro_batches: Sequence[int] = [number for shares in self._rounds for number in self._own(shares)]
        alone = ranks.world_size == 1
        sent = [bucket.values for bucket in buffer.buckets]
        self._received = received = sent if alone else [torch.empty_like(each) for each in sent]
        """For each bucket, what the ranks computed for this one's range in the last round, one after the other."""
        self._sums = [
            OrderedSum(each.new_empty(len(each) // ranks.world_size), micro_batches, alone) for each in self._received
        ]
        # A method would make a cycle, which would keep all these buffers until the next garbage collection.
        self._overlap = BucketOverlap(buffer, lambda index: ranks.start_all_to_all(received[index], sent[index]))
        self._hooks = [gradient.parameter.register_hook(_coalesced) for gradient in buffer.gradients]
        self._exchanges: list[Pending] = []

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        for index, shares in enumerate(self._rounds):
            if index:
                self._add_round(self._rounds[index - 1])
            self._buffer.clear()
            own = [number for number in self._own(shares) if number in numbers]
            for number in own:
                with self._overlap.backward_pass(is_last=number == own[-1]):
                    forward_backward(number)
                self._check_single_gradients()
            self._exchanges = self._overlap.start_remaining()

    def finish(self) -> None:
        self._add_round(self._rounds[-1])
        pairs = zip(self._buffer.buckets, self._sums, strict=True)
        for pending in [self._ranks.start_all_gather(bucket.values, owned.total) for bucket, owned in pairs]:
            pending.wait_on_stream()
        self._ranks.synchronize()

    def close(self) -> None:
        self._overlap.close()
        for hook in self._hooks:
            hook.remove()

    def _own(self, shares: list[range]) -> range:
        return shares[self._ranks.rank] if self._ranks.rank < len(shares) else range(0)

    def _add_round(self, shares: list[range]) -> None:
        for exchange, owned, received in zip(self._exchanges, self._sums, self._received, strict=True):
            exchange.wait_on_stream()
            owned.add(shares, received.view(self._ranks.world_size, -1))

    def _check_single_gradients(self) -> None:
        """Refuses a weight that got two gradients, since adding them one by one to a group's sum gives other bits."""
        if any(gradient.has_repeated for gradient in self._buffer.gradients):
            raise repeated_gradient_error("train.exact")
        self._buffer.attach()


def repeated_gradient_error(key: str) -> InputError:
    return InputError(
        f"{key}: a weight gets more than one gradient in a micro-batch, as a shared one does under "
        "re-entrant checkpointing. Call torch.utils.checkpoint with use_reentrant=False."
    )


class OrderedSum:
    """The sum over a step's micro-batches of one range of the gradient, in the fixed order."""

    def __init__(self, total: Tensor, micro_batches: int, takes_whole_groups: bool = False) -> None:
        self.total = total
        has_partial_groups = micro_batches > GROUP_SIZE and not takes_whole_groups
        self._group_sum = torch.zeros_like(total) if has_partial_groups else total
        self._micro_batches = micro_batches

    def add(self, shares: Sequence[range], by_rank: Tensor) -> None:
        """Adds what each rank computed in a round. The first micro-batch of a step begins a new sum."""
        for share, values in zip(shares, by_rank, strict=False):
            is_first_group = share.start < GROUP_SIZE
            begins_group = share.start % GROUP_SIZE == 0
            ends_group = share.stop % GROUP_SIZE == 0 or share.stop == self._micro_batches
            group_sum = self.total if is_first_group else self._group_sum
            if not begins_group:
                group_sum.add_(values)
            elif ends_group and not is_first_group:
                group_sum = values  # a whole group, which needs no copy
            else:
                group_sum.copy_(values)
            if ends_group and not is_first_group:
                self.total.add_(group_sum)


@unserializable_hook
def _coalesced(gradient: Tensor | None) -> Tensor | None:
    """Sums the repeated rows of a sparse gradient, so that the micro-batch adds to each value once."""
    return gradient.coalesce() if gradient is not None and gradient.is_sparse else gradient
