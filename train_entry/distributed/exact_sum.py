"""Sums the micro-batches' gradients in one order, whatever the number of ranks. This is `train.exact`.

The micro-batches are added one by one within groups of four, and the groups' sums are added one by one:

    (((g0 + g1) + g2) + g3) + (((g4 + g5) + g6) + g7) + ...

These are ordinary floating-point sums, so they need no scale, and NaN and infinity pass through. Each rank owns a range
of every bucket. The step runs in rounds: each rank computes a whole group or one micro-batch, an all-to-all hands the
results to the owners, and they add them in that order. At the end, an all-gather gives every rank all the ranges.

A rank that takes whole groups sends a quarter as often. With one group for each rank, it sends what an all-reduce does.
"""

from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from train_entry.distributed.gradients import GradientBuffer
from train_entry.distributed.overlap import BucketOverlap
from train_entry.distributed.ranks import Pending, Ranks
from train_entry.errors import InputError

GROUP_SIZE = 4


def plan_rounds(micro_batches: int, world_size: int) -> list[list[range]]:
    """Returns the micro-batches that each rank computes in each round. A rank with none is left out of its round.

    Ranks take whole groups as long as that gives none of them more work than dealing out single micro-batches would.
    """
    rounds, start, size = [], 0, GROUP_SIZE
    while left := micro_batches - start:
        longest_with_groups = min(size, left) + _most_for_one(max(0, left - size * world_size), world_size)
        if longest_with_groups > _most_for_one(left, world_size):
            size = 1
        end = min(micro_batches, start + size * world_size)
        rounds.append([range(first, min(first + size, end)) for first in range(start, end, size)])
        start = end
    return rounds


def _most_for_one(micro_batches: int, world_size: int) -> int:
    return -(-micro_batches // world_size)


class ExactSum:
    """The `Reduction` whose result has the same bits at any number of ranks."""

    def __init__(self, buffer: GradientBuffer, ranks: Ranks, micro_batches: int) -> None:
        self._buffer = buffer
        self._ranks = ranks
        self._rounds = plan_rounds(micro_batches, ranks.world_size)
        self.own_micro_batches: Sequence[int] = [number for shares in self._rounds for number in self._own(shares)]
        self._sums = [_OwnedSum(bucket.values, ranks.world_size, micro_batches) for bucket in buffer.buckets]
        self._overlap = BucketOverlap(buffer, self._start_exchange)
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
            pending.wait()

    def close(self) -> None:
        self._overlap.close()
        for hook in self._hooks:
            hook.remove()

    def _own(self, shares: list[range]) -> range:
        return shares[self._ranks.rank] if self._ranks.rank < len(shares) else range(0)

    def _start_exchange(self, index: int) -> Pending:
        return self._ranks.start_all_to_all(self._sums[index].received, self._buffer.buckets[index].values)

    def _add_round(self, shares: list[range]) -> None:
        for exchange, owned in zip(self._exchanges, self._sums, strict=True):
            exchange.wait()
            owned.add_received(shares)

    def _check_single_gradients(self) -> None:
        """Refuses a weight that got two gradients, since adding them one by one to a group's sum gives other bits."""
        if any(gradient.has_repeated for gradient in self._buffer.gradients):
            raise InputError(
                "train.exact: a weight gets more than one gradient in a micro-batch, as a shared one does under "
                "re-entrant checkpointing. Call torch.utils.checkpoint with use_reentrant=False."
            )
        self._buffer.attach()


class _OwnedSum:
    """The sum over the micro-batches of this rank's range of one bucket."""

    def __init__(self, bucket: Tensor, world_size: int, micro_batches: int) -> None:
        self.received = bucket if world_size == 1 else torch.empty_like(bucket)
        """What each rank computed for this range in the last round, one after the other."""
        self._by_rank = self.received.view(world_size, -1)
        self.total = torch.empty_like(self._by_rank[0])
        self._group_sum = self.total if world_size == 1 else torch.zeros_like(self.total)
        self._micro_batches = micro_batches

    def add_received(self, shares: list[range]) -> None:
        """Adds the round's results in their order. The first micro-batch of a step begins a new sum."""
        for share, values in zip(shares, self._by_rank, strict=False):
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
