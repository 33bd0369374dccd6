"""How a model and its gradients are laid out over the ranks."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Protocol

from torch import Tensor, nn

from train_entry.distributed.gradients import GradientBuffer
from train_entry.distributed.ranks import Ranks


class ParallelStrategy(Protocol):
    """All that depends on which rank holds which weights. Every rank makes the same calls, in the same order."""

    def wrap(self, model: nn.Module) -> nn.Module:
        """Returns the model to train, with the same first weights on every rank."""

    def track_gradients(self, parameters: Iterable[nn.Parameter], loss_terms: int) -> None:
        """Names the parameters that train, and the number of loss terms whose sums are reduced with them."""

    def zero_grad(self) -> None:
        """Begins a step."""

    def micro_batch(self) -> contextlib.AbstractContextManager[None]:
        """Wraps the forward and backward pass of one micro-batch."""

    def add_loss(self, term: int, value: Tensor) -> None:
        """Adds one micro-batch's sum of a loss term."""

    def finish_backward(self) -> tuple[list[float], float]:
        """Reduces over the ranks. Returns the sum of each loss term, and the global norm of the gradient."""

    def finalise_gradients(self, factor: float, clip_value: float | None) -> None:
        """Scales and then clips the reduced gradient, and leaves it in each parameter's `grad`."""

    @property
    def has_buffers(self) -> bool:
        """Whether the forward pass may change stored state, such as running statistics."""

    def sync_buffers(self) -> None:
        """Makes that state the same on every rank."""

    def pieces_to_save(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Returns the part of the model's and optimizer's tensors that this rank writes to a checkpoint."""

    def distribute(self, state: Mapping[str, Tensor]) -> None:
        """Fills this rank's tensors in place, after rank 0 has read a checkpoint into its own."""

    def model_to_export(self) -> nn.Module | None:
        """Returns the model with whole weights on the rank that exports it, and None on the others."""


class Replicated:
    """Data parallelism: every rank holds the whole model, and the gradients are summed once a step."""

    _model: nn.Module
    _buffers: list[Tensor]
    _gradients: GradientBuffer

    def __init__(self, ranks: Ranks) -> None:
        self._ranks = ranks

    def wrap(self, model: nn.Module) -> nn.Module:
        tensors = model_tensors(model).values()
        self._ranks.broadcast(tensors)
        self._model = model
        self._buffers = [tensor for tensor in tensors if not isinstance(tensor, nn.Parameter)]
        return model

    def track_gradients(self, parameters: Iterable[nn.Parameter], loss_terms: int) -> None:
        self._gradients = GradientBuffer(parameters, loss_terms)

    def zero_grad(self) -> None:
        self._gradients.clear()

    @contextlib.contextmanager
    def micro_batch(self) -> Iterator[None]:
        yield
        self._gradients.after_micro_batch()

    def add_loss(self, term: int, value: Tensor) -> None:
        self._gradients.loss_sums[term].add_(value.detach())

    def finish_backward(self) -> tuple[list[float], float]:
        self._gradients.all_reduce(self._ranks)
        return self._gradients.loss_sums.tolist(), self._gradients.norm()

    def finalise_gradients(self, factor: float, clip_value: float | None) -> None:
        self._gradients.scale(factor)
        if clip_value:
            self._gradients.clamp(clip_value)
        self._gradients.before_optimizer_step()

    @property
    def has_buffers(self) -> bool:
        return bool(self._buffers)

    def sync_buffers(self) -> None:
        self._ranks.broadcast(self._buffers)

    def pieces_to_save(self, state: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        return state if self._ranks.is_main else {}

    def distribute(self, state: Mapping[str, Tensor]) -> None:
        self._ranks.broadcast(state[name] for name in sorted(state))

    def model_to_export(self) -> nn.Module | None:
        return self._model if self._ranks.is_main else None


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Returns the parameters and stored buffers by name. A tied weight comes once, under its first name."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())
