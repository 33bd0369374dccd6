"""Keeps a model's persistent buffers, such as batch normalisation's running statistics, equal on all ranks."""

import contextlib
from collections.abc import Callable, Iterator

import torch
from torch import Tensor, nn

from train_entry.distributed.ranks import Ranks, as_bytes
from train_entry.errors import PeerLost


class ModelBuffers:
    """The model's persistent buffers. They are looked up at each use, since a forward pass may replace them."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict(keep_vars=True).keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in stored]
        self._places = [(model.get_submodule(module), name) for module, _, name in paths]
        self._before_step: list[Tensor] = []

    def tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def snapshot(self) -> list[Tensor]:
        """Returns a copy of the values, for `restore`."""
        return [tensor.detach().clone() for tensor in self.tensors()]

    def restore(self, snapshot: list[Tensor]) -> None:
        for tensor, values in zip(self.tensors(), snapshot, strict=True):
            tensor.detach().copy_(values)

    @contextlib.contextmanager
    def during_step(self, forward_backward: Callable[[int], None], exact: bool) -> Iterator[Callable[[int], None]]:
        """Wraps a step's passes, and yields the function that is to compute each micro-batch.

        With `exact`, every micro-batch starts from the step's buffers, and those of micro-batch 0, on rank 0, are kept.
        """
        before = after = self._before_step = self.snapshot()

        def from_the_same_buffers(number: int) -> None:
            nonlocal after
            self.restore(before)
            forward_backward(number)
            if number == 0:
                after = self.snapshot()

        with self.undoing_step_if_peer_is_lost():
            yield from_the_same_buffers if exact else forward_backward
        if exact:
            self.restore(after)

    @contextlib.contextmanager
    def undoing_step_if_peer_is_lost(self) -> Iterator[None]:
        try:
            yield
        except PeerLost:
            self.restore(self._before_step)
            raise

    def broadcast(self, ranks: Ranks) -> None:
        """Gives every rank the values of rank 0, in one collective."""
        if ranks.world_size == 1 or not (tensors := [tensor.detach() for tensor in self.tensors()]):
            return
        packed = torch.cat([as_bytes(tensor).to(tensors[0].device) for tensor in tensors])
        ranks.broadcast([packed])
        for tensor, values in zip(tensors, packed.split([tensor.nbytes for tensor in tensors]), strict=True):
            tensor.copy_(values.clone().view(tensor.dtype).view(tensor.shape))
