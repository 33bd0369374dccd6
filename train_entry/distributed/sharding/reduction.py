"""Sums a sharded model's gradients, so that each rank ends with the sum for its own pieces.

The step runs in rounds of one micro-batch for each rank. As soon as the backward pass has left a block, an all-to-all
hands each range of its gradient to the owner, and the whole gradient is freed. Every rank sends the blocks in one fixed
order, with zeros for what it has not computed. FSDP2's own reduction would need the same weights to get a gradient on
all ranks, and could not add in the order of `train.exact`.
"""

import functools
from collections import deque
from collections.abc import Callable, Collection, Sequence

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.gradients.exact_sum import OrderedSum, repeated_gradient_error
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.layout import FlatWeights
from train_entry.distributed.sharding.unit import FsdpUnit
from train_entry.distributed.sharding.weights import ShardedModel


class FlatGradient:
    """The gradient of one `FlatWeights`, summed in 32 bits or more.

    The ranks of one copy exchange their ranges, and the copies' sums are added at the end. In an exact run all ranks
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
        """The sum for this rank's pieces, once `finish` has returned."""
        self._own_part = self._padded if self._parts == 1 else self._padded.new_zeros(self._part_size)
        self._ordered = OrderedSum(self._own_part, exact_micro_batches) if exact_micro_batches else None

    def send(self, shares: Sequence[range], is_first: bool) -> Callable[[], None]:
        """Starts the exchange of the whole weights' gradients. Returns a function that waits for it and adds them."""
        sent = self.total.new_zeros(self.flat.size)
        for weight, place in zip(self.flat.weights, self.flat.wholes_in(sent), strict=True):
            gradient, weight.whole.grad = weight.whole.grad, None
            if gradient is not None:
                place.add_(gradient.coalesce() if gradient.is_sparse else gradient)
        if self._parts > 1:
            by_shard = functional.pad(sent.view(-1, len(self.total)), (0, len(self._padded) - len(self.total)))
            sent = by_shard.view(len(by_shard), self._parts, -1).transpose(0, 1).flatten()
        received = torch.empty_like(sent)
        pending = self._senders.start_all_to_all(received, sent)

        def add() -> None:
            pending.wait()
            by_rank = received.view(self._senders.world_size, -1)
            if self._ordered:
                self._ordered.add(shares, by_rank)
                return
            if is_first:
                self.total.zero_()
            for values in by_rank:
                self.total.add_(values)

        return add

    def finish(self) -> None:
        if self._parts > 1:
            self._replicas.start_all_gather(self._padded, self._own_part).wait()
        else:
            self._replicas.all_reduce(self.total)


class ShardedSum:
    """Runs a step's micro-batches on a sharded model, and reduces each block's gradient as soon as it is complete."""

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
        self._blocks = [unit for unit in reversed(weights.blocks) if self._of_unit[unit]]
        self._trained = {
            unit: [each.whole for each in unit.weights if each.whole.requires_grad] for unit in self._blocks
        }
        self._hooks = [
            whole.register_post_accumulate_grad_hook(self._on_gradient)
            for trained in self._trained.values()
            for whole in trained
        ]
        self._unsent: deque[FsdpUnit] = deque()
        self._shares: list[range] = []
        self._begun: set[FsdpUnit] = set()
        self._additions: list[Callable[[], None]] = []

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        weights, world_size = self._weights, self._ranks.world_size
        self._begun.clear()
        with weights.in_use():
            for first in range(0, self._count, world_size):
                end = min(first + world_size, self._count)
                self._shares, self._unsent = [range(each, each + 1) for each in range(first, end)], deque(self._blocks)
                for unit in self._blocks:
                    unit.has_run = False
                if (number := first + self._ranks.rank) in numbers:
                    weights.run_pass(functools.partial(forward_backward, number))
                while self._unsent:
                    self._send(self._unsent.popleft())
                self._check_single_gradients()
                # The outer unit stays gathered, so its gradient is sent only once unless the order of sums is fixed.
                for unit in weights.outer if weights.is_exact or end == self._count else ():
                    self._send(unit)

    def finish(self) -> None:
        self._add_received()
        for gradient in self.gradients:
            gradient.finish()

    def close(self) -> None:
        for hook in self._hooks:
            hook.remove()
        for weight in self._weights.by_name.values():
            weight.whole.grad = None

    def _on_gradient(self, _: Tensor) -> None:
        while self._unsent and self._is_complete(self._unsent[0]):
            self._send(self._unsent.popleft())

    def _is_complete(self, unit: FsdpUnit) -> bool:
        """Tells whether all the unit's gradients are there. An unused weight holds it back until the pass ends."""
        return not unit.has_run or all(whole.grad is not None for whole in self._trained[unit])

    def _send(self, unit: FsdpUnit) -> None:
        self._weights.lockstep.serve_others()
        self._add_received()
        self._additions = [gradient.send(self._shares, unit not in self._begun) for gradient in self._of_unit[unit]]
        self._begun.add(unit)

    def _add_received(self) -> None:
        while self._additions:
            self._additions.pop(0)()

    def _check_single_gradients(self) -> None:
        if any(whole.grad is not None for trained in self._trained.values() for whole in trained):
            raise repeated_gradient_error("train.shard")
