"""The interface for training on several ranks, and its plain form: data parallelism with a replicated model."""

from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Protocol

from torch import Tensor, nn

from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.determinism import align_weights, reject_max_norm_embeddings
from train_entry.distributed.gradients.buffer import GradientBuffer
from train_entry.distributed.gradients.exact_sum import ExactSum
from train_entry.distributed.gradients.reduction import AllReduce
from train_entry.distributed.model_state import ModelState
from train_entry.distributed.ranks import Ranks


class ParallelStrategy(Protocol):
    """Lays a model out over the ranks and reduces its gradients. Every rank makes the same calls in the same order."""

    state: ModelState
    """The model, which the strategy has prepared for training in place."""
    shards: Ranks
    """The ranks that together hold one copy of the model."""
    replicas: Ranks
    """The ranks that hold the same part of it as this one."""
    survives_loss_of_peer: bool
    """Whether one node holds a whole copy."""

    def join(self, ranks: Ranks) -> None:
        """Lays the model out over a group of ranks, and drops the buffers that the last group may still write to."""

    def broadcast_initial_weights(self) -> None:
        """Gives every rank the same weights, at a first start."""

    def track_gradients(self, parameters: Iterable[nn.Parameter], loss_terms: int, micro_batches: int) -> Sequence[int]:
        """Allocates the gradients of the parameters that train, and the loss terms' sums that are reduced with them.

        Returns which of a step's `micro_batches` this rank computes.
        """

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        """Begins a step, and calls `forward_backward` for each of this rank's micro-batches that is not empty."""

    def add_loss(self, term: int, value: Tensor) -> None:
        """Adds one micro-batch's sum of a loss term."""

    def finish_backward(self) -> tuple[list[float], float]:
        """Reduces over the ranks. Returns the sum of each loss term, and the global norm of the gradient.

        If this or `accumulate` raises `PeerLost`, the model is as it was before the step.
        """

    def finalise_gradients(self, factor: float, clip_value: float | None) -> None:
        """Scales and then clips the reduced gradient, and leaves it in each parameter's `grad`."""

    def close(self) -> None:
        """Removes the strategy's gradient hooks from the model, and lets go of its sums."""


class Replicated:
    """Data parallelism: every rank holds the whole model, and the gradients are summed once a step.

    With `exact`, neither the sums nor the buffers depend on the number of ranks.
    """

    survives_loss_of_peer = True
    _gradients: GradientBuffer

    def __init__(self, state: ModelState, exact: bool = False) -> None:
        if exact:
            reject_max_norm_embeddings(state.model)
            align_weights(state.model)
        self.state = state
        self.shards = self.replicas = Ranks()
        self._buffers = ModelBuffers(state.model)
        self._reduction: AllReduce | ExactSum | None = None
        self._exact = exact

    def join(self, ranks: Ranks) -> None:
        if self._reduction:  # the old buffer is freed before the new one is made
            for gradient in self._gradients.gradients:
                gradient.parameter.grad = None
            self.close()
        self.replicas = ranks

    def broadcast_initial_weights(self) -> None:
        self.replicas.broadcast(self.state.tensors().values())

    def track_gradients(self, parameters: Iterable[nn.Parameter], loss_terms: int, micro_batches: int) -> Sequence[int]:
        self._gradients = GradientBuffer(parameters, loss_terms + 1, self.replicas.world_size)
        self._loss_sums = self._gradients.scalars[:loss_terms]
        self._reduction = (ExactSum if self._exact else AllReduce)(self._gradients, self.replicas, micro_batches)
        return self._reduction.own_micro_batches

    def accumulate(self, numbers: Collection[int], forward_backward: Callable[[int], None]) -> None:
        assert self._reduction
        with self._buffers.during_step(forward_backward, self._exact) as compute:
            self._reduction.accumulate(numbers, compute)

    def add_loss(self, term: int, value: Tensor) -> None:
        # Rounded to the sum's type first, so that a group's sum is the same wherever it is made.
        self._loss_sums[term].add_(value.detach().to(self._loss_sums))

    def finish_backward(self) -> tuple[list[float], float]:
        assert self._reduction
        with self._buffers.undoing_step_if_peer_is_lost():
            self._reduction.finish()
            self._buffers.broadcast(self.replicas)  # so that any rank's state can be the one that goes on
        return self._loss_sums.tolist(), self._gradients.norm(self._exact)

    def finalise_gradients(self, factor: float, clip_value: float | None) -> None:
        self._gradients.finalise(factor, clip_value)

    def close(self) -> None:
        if self._reduction:
            self._reduction.close()
            self._reduction = None
            del self._gradients, self._loss_sums
