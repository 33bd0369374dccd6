"""Sums a sharded model's gradients, so that each rank ends with the sum for its own pieces.

The step runs in rounds of one micro-batch for each rank. As soon as the backward pass has left a block, a collective
hands each range of its gradient to the owner, and the whole gradient is freed. Every rank sends the blocks from the
last to the first, with zeros for what it has not computed.
"""

import itertools
from collections.abc import Callable, Collection, Sequence

import torch
from torch.nn import functional

from train_entry.console import log
from train_entry.distributed.gradients.exact_sum import OrderedSum, repeated_gradient_error
from train_entry.distributed.ranks import Pending, Ranks
from train_entry.distributed.sharding.layout import FlatWeights
from train_entry.distributed.sharding.unit import Unit
from train_entry.distributed.sharding.weights import ShardedModel


class FlatGradient:
    """The gradient of one `FlatWeights`, summed in 32 bits or more.

    The ranks of one copy exchange their ranges, and the copies' sums are then added. In an exact run all ranks
    exchange, and each adds up a part of its range for all copies, since only so can the order be kept.
    """

    def __init__(self, flat: FlatWeights, senders: Ranks, replicas: Ranks, exact_micro_batches: int | None) -> None:
        self.flat = flat
        self._senders = senders
        self._replicas = replicas
        self._parts = replicas.world_size if exact_micro_batches else 1
        self._part_size = -(-len(flat.local) // self._parts)
        dtype = torch.promote_types(flat.local.dtype, torch.float32)
        self._padded = flat.local.new_zeros(self._part_size * self._parts, dtype=dtype)
        self.total = self._padded[: len(flat.local)]
        """The sum for this rank's pieces, once `wait_for_copies` has returned."""
        self._own_part = self._padded if self._parts == 1 else self._padded.new_zeros(self._part_size)
        self._ordered = OrderedSum(self._own_part, exact_micro_batches) if exact_micro_batches else None
        self._sum_over_copies = Pending()

    def send(self, shares: Sequence[range], is_first: bool, is_last: bool) -> Callable[[], None]:
        """Starts the exchange of the whole weights' gradients. Returns a function that waits for it and adds them.

        After the step's last exchange, that function also starts the sum over the copies.
        """
        sent = self.total.new_zeros(self.flat.size)
        for weight, place in zip(self.flat.weights, self.flat.wholes_in(sent), strict=True):
            gradient, weight.whole.grad = weight.whole.grad, None
            if gradient is not None:
                place.add_(gradient.coalesce() if gradient.is_sparse else gradient)
        if self._parts > 1:
            by_shard = functional.pad(sent.view(-1, len(self.total)), (0, len(self._padded) - len(self.total)))
            sent = by_shard.view(len(by_shard), self._parts, -1).transpose(0, 1).flatten()
        # NCCL's reduce-scatter adds on the way, in an order of its own. gloo's is an all-reduce, which sends more.
        if self._ordered or sent.is_cpu:
            received = torch.empty_like(sent)
            pending = self._senders.start_all_to_all(received, sent)
        else:
            received = torch.empty_like(self.total)
            pending = self._senders.start_reduce_scatter(received, sent)

        def add() -> None:
            pending.wait_on_stream()
            summands = received.view(-1, self._part_size)
            if self._ordered:
                self._ordered.add(shares, summands)
            else:
                if is_first:
                    self.total.zero_()
                for values in summands:
                    self.total.add_(values)
            if is_last:
                self._sum_over_copies = self._start_sum_over_copies()

        return add

    def wait_for_copies(self) -> None:
        self._sum_over_copies.wait_on_stream()

    def _start_sum_over_copies(self) -> Pending:
        if self._parts > 1:
            return self._replicas.start_all_gather(self._padded, self._own_part)
        return self._replicas.start_all_reduce(self.total)


class ShardedSum:
    """Runs a step's micro-batches on a sharded model, and reduces each block's gradient as soon as it is complete.

    The ranks agree on a backward pass before it begins, so each offers the gradients that the forward calls lead it to
    expect. That is wrong if the pass turns back, as it does to recompute several blocks at once. The step is then
    repeated, and from then on a rank offers only the gradients that it has.
    """

    def __init__(self, weights: ShardedModel, ranks: Ranks, shards: Ranks, replicas: Ranks, count: int) -> None:
        """`count` is the number of micro-batches in a step."""
        self.own_micro_batches: Sequence[int] = ranks.own_indices(count)
        self._weights = weights
        self._ranks = ranks
        self._count = count
        senders, exact_count = (ranks, count) if weights.is_exact else (shards, None)
        self._of_unit = {
            unit: [FlatGradient(flat, senders, replicas, exact_count) for flat in unit.flats if flat.is_trained]
            for unit in weights.units
        }
        self.gradients = [gradient for each in self._of_unit.values() for gradient in each]
        self._trained = {
            block: [each.whole for each in unit.weights if each.whole.requires_grad]
            for block, unit in enumerate(weights.blocks)
            if self._of_unit[unit]
        }
        self._offers_in_advance = True
        self._has_loss = False
        self._unsent: list[int] = []
        self._shares: list[range] = []
        self._begun: set[Unit] = set()
        self._additions: list[Callable[[], None]] = []

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> bool:
        """Returns False, on all ranks, if the step must be computed again."""
        weights, world_size, was_late = self._weights, self._ranks.world_size, False
        self._begun.clear()
        with weights.gathering(self):
            for first in range(0, self._count, world_size):
                if first and weights.is_exact:  # otherwise the outer unit's gradient adds up here, and is sent once
                    weights.schedule.serve_others()
                    self._send(weights.outer)
                self._begin_round(range(first, min(first + world_size, self._count)))
                if (number := first + self._ranks.rank) in numbers:
                    forward_backward(number)
                weights.schedule.finish_pass()
                while self._unsent:
                    weights.schedule.serve_pass(self._unsent)
                was_late |= self._drop_late_gradients()
        self._send(weights.outer)
        if self._trained and self._offers_in_advance and self._ranks.all_reduce_numbers([was_late])[0]:
            log.info("train.shard: the backward pass takes the blocks out of order, so its reductions overlap less.")
            self._offers_in_advance = False
            self.finish()
            return False
        return True

    def expect_last_backward(self) -> None:
        """Notes that the micro-batch's loss is known. A backward pass before that, inside the loss, sends nothing."""
        self._has_loss = True

    def offer(self, first: int) -> list[int]:
        if not self._has_loss:
            return []
        if self._offers_in_advance:
            incomplete = list(self._weights.calls.awaiting_backward)
            while incomplete and incomplete[-1] <= first:  # the pass goes on until a call turns back
                first = incomplete.pop()
        else:
            used = self._weights.calls.used & self._trained.keys()
            incomplete = [block for block in used if any(whole.grad is None for whole in self._trained[block])]
        return list(itertools.takewhile(lambda block: block not in incomplete, self._unsent))

    def send(self, block: int) -> None:
        self._unsent.remove(block)
        self._send(self._weights.blocks[block])

    def finish(self) -> None:
        self._add_received()
        for gradient in self.gradients:
            gradient.wait_for_copies()

    def close(self) -> None:
        for weight in self._weights.by_name.values():
            weight.whole.grad = None

    def _begin_round(self, numbers: range) -> None:
        self._shares = [range(number, number + 1) for number in numbers]
        self._unsent, self._has_loss = sorted(self._trained, reverse=True), False
        self._weights.calls.clear()

    def _send(self, unit: Unit) -> None:
        self._add_received()
        is_first, is_last = unit not in self._begun, self._shares[-1].stop == self._count
        self._additions = [gradient.send(self._shares, is_first, is_last) for gradient in self._of_unit[unit]]
        self._begun.add(unit)

    def _add_received(self) -> None:
        while self._additions:
            self._additions.pop(0)()

    def _drop_late_gradients(self) -> bool:
        """Frees the gradients that came after their block was sent, and returns whether there were any."""
        late = [whole for trained in self._trained.values() for whole in trained if whole.grad is not None]
        if late and not self._offers_in_advance:
            raise repeated_gradient_error("train.shard")
        for whole in late:
            whole.grad = None
        return bool(late)
