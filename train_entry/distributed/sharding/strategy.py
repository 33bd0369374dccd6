"""The `ParallelStrategy` of `train.shard`."""

import math
from collections.abc import Callable, Collection, Iterable, Sequence

import torch
from torch import Tensor, nn

from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.deferred import values_of
from train_entry.distributed.determinism import reject_max_norm_embeddings
from train_entry.distributed.gradients.buffer import scale_and_clip
from train_entry.distributed.gradients.exact_sum import OrderedSum
from train_entry.distributed.gradients.norm import exact_norm, sum_of_squares
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks
from train_entry.distributed.sharding.reduction import ShardedSum
from train_entry.distributed.sharding.weights import ShardedModel
from train_entry.errors import InputError


class Sharded:
    """Data parallelism in which each rank keeps only a piece of the weights, the gradient and the optimizer's state.

    With a `node`, which is this process's place in its pod, each pod holds a copy. Otherwise all ranks share one, and
    it is sharded anew for each group. `rebuild` builds the model with its initial weights once more.
    """

    def __init__(
        self,
        state: ModelState,
        device: torch.device,
        autocast_dtype: torch.dtype | None,
        node: Ranks | None,
        exact: bool,
        rebuild: Callable[[], nn.Module],
    ) -> None:
        reject_max_norm_embeddings(state.model, "train.shard")
        self.state = state
        self.shards = self.replicas = self._ranks = Ranks()
        self.survives_loss_of_peer = node is not None
        self._node = node
        self._exact = exact
        self._rebuild = rebuild
        self._initial = _tensors_of(state.model)
        """The initial weights and buffers, whole or deferred. They are dropped when training begins."""
        self._place: tuple[int, int] | None = None
        self._reduction: ShardedSum | None = None
        self._buffers_after_step: list[Tensor] = []

        self.sharding = ShardedModel(state.model, device, autocast_dtype, exact)
        self._buffers = ModelBuffers(state.model)
        if node:  # a newcomer reads a frozen base while the others still train
            self._allocate_pieces(node)

    def join(self, ranks: Ranks) -> None:
        """Keeps the last step's gradient, since another rank may have applied it. See `TrainModule.catch_up`."""
        size = self._node.world_size if self._node else ranks.world_size
        if ranks.world_size % size or (self._node and ranks.rank % size != self._node.rank):
            raise InputError("train.shard: node needs the same number of processes on every node.")
        copies = [range(first, first + size) for first in range(0, ranks.world_size, size)]
        self._ranks, self.shards = ranks, ranks.split(copies)
        self.replicas = ranks.split(list(zip(*copies, strict=True)))
        self._allocate_pieces(self.shards)
        self.sharding.join(self.shards)

    def broadcast_initial_weights(self) -> None:
        initial = self._initial_tensors()
        for name, parameter in self.state.model.named_parameters():
            if not self.state.is_base_weight(parameter):
                self.sharding.by_name[name].fill_from(initial[name])
        for name, buffer in self.state.model.named_buffers():
            buffer.copy_(values_of(initial[name]))
        self.replicas.broadcast(self.state.tensors().values())
        self._buffers.broadcast(self._ranks)

    def track_gradients(self, parameters: Iterable[nn.Parameter], loss_terms: int, micro_batches: int) -> Sequence[int]:
        self._initial = {}
        self.close()
        self._reduction = ShardedSum(self.sharding, self._ranks, self.shards, self.replicas, micro_batches)
        self._losses = self._reduction.gradients[0].total.new_zeros(micro_batches, loss_terms)
        return self._reduction.own_micro_batches

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        assert self._reduction

        def numbered_pass(number: int) -> None:
            self._number = number
            forward_backward(number)

        before = self._buffers.snapshot()
        while True:
            self._losses.zero_()
            with self._buffers.during_step(numbered_pass, self._exact) as compute:
                if self._reduction.accumulate(numbers, compute):
                    return
            self._buffers.restore(before)

    def add_loss(self, term: int, value: Tensor) -> None:
        assert self._reduction
        self._reduction.expect_last_backward()
        self._losses[self._number, term].add_(value.detach().to(self._losses))

    def finish_backward(self) -> tuple[list[float], float]:
        """Ends with a collective of all ranks, so that every rank has its gradient once this has returned on any."""
        assert self._reduction
        with self._buffers.undoing_step_if_peer_is_lost():
            self._reduction.finish()
            self._ranks.start_all_reduce(self._losses).wait_on_stream()  # each row is zero on all ranks but one
            self._ranks.synchronize()
            self._buffers.broadcast(self._ranks)
            self._buffers_after_step = self._buffers.snapshot()
            totals = [gradient.total for gradient in self._reduction.gradients] if self.replicas.is_main else []
            if self._exact:
                norm = exact_norm(totals, self._ranks)
            else:
                norm = math.sqrt(self._ranks.all_reduce_numbers([sum_of_squares(totals)])[0])
        losses = self._losses.cpu()
        sums = OrderedSum(torch.empty_like(losses[0]), len(losses))
        sums.add([range(number, number + 1) for number in range(len(losses))], losses)
        return sums.total.tolist(), norm

    def finalise_gradients(self, factor: float, clip_value: float | None) -> None:
        assert self._reduction
        self._buffers.restore(self._buffers_after_step)
        for gradient in self._reduction.gradients:
            flat, total = gradient.flat, gradient.total
            scale_and_clip(total, factor, clip_value)
            for weight, piece in zip(flat.weights, flat.pieces_in(total.to(flat.local.dtype)), strict=True):
                weight.piece.grad = piece

    def close(self) -> None:
        if self._reduction:
            self._reduction.close()
            self._reduction = None
        for weight in self.sharding.by_name.values():
            weight.piece.grad = None

    def _allocate_pieces(self, shards: Ranks) -> None:
        """Allocates this rank's pieces, unless it has the right ones, and loads those of a frozen base."""
        if self._place == (shards.rank, shards.world_size):
            return
        self.close()
        for flat in self.sharding.flats:
            flat.allocate(shards)
        for name, parameter in self.state.model.named_parameters():
            if self.state.is_base_weight(parameter):
                self.sharding.by_name[name].fill_from(self._initial_tensors()[name])
        self._place = shards.rank, shards.world_size

    def _initial_tensors(self) -> dict[str, Tensor]:
        self._initial = self._initial or _tensors_of(self._rebuild())
        return self._initial


def _tensors_of(model: nn.Module) -> dict[str, Tensor]:
    return {**dict(model.named_parameters()), **dict(model.named_buffers())}
