"""The whole batch of a step, as `Task.prepare_step` sees it."""

import contextlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from train_entry.context import Context
from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.devices import map_tensors
from train_entry.errors import InputError, Stopped
from train_entry.tasks.base import Task

T = TypeVar("T")


@dataclass
class Step:
    """The batch that `Task.prepare_step` gets. This class serves validation, where one process has all of it."""

    _task: Task
    _model: nn.Module
    _context: Context
    micro_batches: dict[int, Any]
    """This process's micro-batches that are not empty, by their numbers within the batch. It may have none."""
    number: int | None = None
    """The number of steps that are done, or None in validation."""

    def map(self, function: Callable[[Any], T]) -> dict[int, T]:
        """Calls `function` on each of `micro_batches`, and returns its results by their numbers.

        It may run the model, without gradients. The device, the precision and the dropout are those of `forward`.
        """
        return {number: self._call(function, batch) for number, batch in self.micro_batches.items()}

    def gather(self, values: Mapping[int, T]) -> dict[int, T]:
        """Takes a value for each of `micro_batches`, and returns those of all processes, sorted by number."""
        return {number: map_tensors(values[number], self._copy_to_device) for number in sorted(values)}

    def prepare(self) -> dict[int, Any]:
        """Calls the task's `prepare_step`, and returns the micro-batches that it gives."""
        prepared = self._task.prepare_step(self._model, self)
        if not isinstance(prepared, Mapping) or prepared.keys() != self.micro_batches.keys():
            raise InputError(
                "The task's prepare_step() must return a dict with the keys of step.micro_batches, "
                f"which are {list(self.micro_batches)} in this process."
            )
        return {number: prepared[number] for number in self.micro_batches}

    def _call(self, function: Callable[[Any], T], batch: Any) -> T:
        with torch.no_grad(), self._context.autocast():
            return function(self._context.to_device(batch))

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """Gives a tensor the same layout whether or not it has travelled, since the order of sums may follow that."""
        return tensor.detach().to(self._context.device, copy=True, memory_format=torch.contiguous_format)


class TrainingStep(Step):
    """A batch that is spread over the processes. All of them must call `map` and `gather`, in the same order."""

    number: int
    _seedings = 0

    def map(self, function: Callable[[Any], T]) -> dict[int, T]:
        """Also leaves the model's buffers as they were. Raises `Stopped` on all processes if any was asked to stop."""
        results, buffers = {}, ModelBuffers(self._model)
        before = buffers.snapshot()
        with self._task.adaptations.weights_in_use(), contextlib.suppress(Stopped):
            for number, batch in self.micro_batches.items():
                self._context.check_not_stopped()
                seed_dropout(self._context, self._task.experiment.seed, self.number, number)
                try:
                    results[number] = self._call(function, batch)
                finally:
                    buffers.restore(before)
        if any(self._context.ranks.all_reduce_numbers([len(results) < len(self.micro_batches)])):
            raise Stopped("stopped on request")
        self._seed_all_alike()
        return results

    def gather(self, values: Mapping[int, T]) -> dict[int, T]:
        by_rank = self._context.ranks.all_gather_values(dict(values))
        return super().gather({number: value for own in by_rank for number, value in own.items()})

    def prepare(self) -> dict[int, Any]:
        self._seed_all_alike()
        return super().prepare()

    def _seed_all_alike(self) -> None:
        """Gives every process the same random numbers, whichever micro-batches it has computed."""
        self._context.seed(self._task.experiment.seed, "prepare", self.number, self._seedings)
        self._seedings += 1


def seed_dropout(context: Context, seed: int, step: int, micro_batch: int) -> None:
    """Seeds a pass over one micro-batch, so that every pass over it in that step draws the same random numbers."""
    context.seed(seed, "dropout", step, micro_batch)
