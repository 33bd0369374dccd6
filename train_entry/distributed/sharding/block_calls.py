"""Makes a block's weights whole for each forward call, and again when the backward pass reaches that call."""

import functools
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.autograd.graph import Node

from train_entry.distributed.devices import map_tensors
from train_entry.distributed.sharding.schedule import Schedule
from train_entry.distributed.sharding.unit import Unit

T = TypeVar("T")


class BlockCalls:
    """Runs the calls of a model's blocks on a schedule. It leaves their inputs, outputs and graph as they are."""

    def __init__(self, schedule: Schedule) -> None:
        self.used: set[int] = set()
        """The blocks that have been called since `clear`."""
        self.awaiting_backward: list[int] = []
        """The block of each call that a backward pass has yet to reach, in the order of the calls."""
        self._schedule = schedule
        self._running: list[Unit] = []

    def clear(self) -> None:
        self.used.clear()
        self.awaiting_backward.clear()

    def run(self, block: int, function: Callable[[], T]) -> T:
        first_node, output = self._enter(block), None
        try:
            output = function()
        finally:
            self._leave(block, first_node, output)
        return output

    @torch._disable_dynamo
    def _enter(self, block: int) -> int:
        """Puts the whole weights in the model, and returns the sequence number of the next autograd node."""
        if self._running:  # the block that calls this one goes on afterwards, in the backward pass too
            self._running[-1].stays_gathered = True
        self._schedule.advance_to(block, is_backward=_is_recomputing())
        self._running.append(self._schedule.blocks[block])
        self._running[-1].put_whole_weights()
        self.used.add(block)
        return torch.autograd._get_sequence_nr()

    @torch._disable_dynamo
    def _leave(self, block: int, first_node: int, output: object) -> None:
        if (unit := self._running.pop()) not in self._running and not _is_recomputing():
            unit.put_placeholders()
        # An older node is that of an input which the block hands on, such as T5's position bias.
        nodes = [node for node in _nodes_of(output) if node._sequence_nr() >= first_node]
        for node in nodes:
            node.register_prehook(functools.partial(self._before_backward, block, len(self.awaiting_backward)))
        if nodes and not _is_recomputing():
            self.awaiting_backward.append(block)

    def _before_backward(self, block: int, call: int, gradients: Any) -> None:
        """Autograd runs its nodes from the newest to the oldest, so it has left all the later calls."""
        del self.awaiting_backward[call:]
        self._schedule.advance_to(block, is_backward=True)
        self._schedule.blocks[block].put_whole_weights()  # for activations that are recomputed inside the block


def _nodes_of(output: object) -> Iterator[Node]:
    """Returns the output's autograd nodes, and those of its views' bases, which a change in place does not replace."""
    tensors: list[Tensor | None] = []

    def collect(tensor: Tensor) -> Tensor:
        tensors.extend((tensor, tensor._base))
        return tensor

    if torch.is_grad_enabled():
        map_tensors(output, collect)
    return (tensor.grad_fn for tensor in tensors if tensor is not None and tensor.grad_fn)


def _is_recomputing() -> bool:
    """Tells whether a backward pass is running, in which a forward call recomputes a block's activations."""
    return torch._C._current_graph_task_id() != -1
