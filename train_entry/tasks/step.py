"""The whole batch of a step, as `Task.prepare_step` sees it."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from train_entry.context import Context
from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.devices import map_tensors
from train_entry.errors import InputError, Stopped
from train_entry.tasks.base import Task

T = TypeVar("T")


class Step:
    """The batch that `Task.prepare_step` gets. This class serves validation, where one process has all of it."""

    number: int | None = None
    """The number of steps that are done, or None in validation."""

    def __init__(self, task: Task, model: nn.Module, context: Context, micro_batches: dict[int, Any]) -> None:
        self.micro_batches = micro_batches
        """This process's micro-batches that are not empty, by their numbers within the batch. It may have none."""
        self._task = task
        self._model = model
        self._context = context
        self._weight_guard = _WeightGuard(model)

    def map(self, function: Callable[[Any], T]) -> dict[int, T]:
        """Calls `function` on each of `micro_batches`, and returns its results by their numbers.

        It may run the model, without gradients. The device, the precision and the dropout are those of `forward`.
        """
        with self._weight_guard.lifted():
            return self._map(function)

    def gather(self, values: Mapping[int, T]) -> dict[int, T]:
        """Takes a value for each of `micro_batches`, and returns those of all processes, sorted by number."""
        gathered = self._gather(self._by_micro_batch(values, "step.gather() takes"))
        return {number: map_tensors(gathered[number], self._copy_to_device) for number in sorted(gathered)}

    def prepare(self) -> dict[int, Any]:
        """Calls the task's `prepare_step`, and returns the micro-batches that it gives."""
        with self._weight_guard:
            prepared = self._task.prepare_step(self._model, self)
        return self._by_micro_batch(prepared, "The task's prepare_step() must return")

    def _map(self, function: Callable[[Any], T]) -> dict[int, T]:
        return {number: self._call(function, batch) for number, batch in self.micro_batches.items()}

    def _gather(self, values: dict[int, T]) -> dict[int, T]:
        return values

    def _by_micro_batch(self, values: Mapping[int, T], subject: str) -> dict[int, T]:
        """Returns the values in the order of `micro_batches`, and refuses any other keys."""
        if not isinstance(values, Mapping) or values.keys() != self.micro_batches.keys():
            keys = list(self.micro_batches)
            raise InputError(f"{subject} a dict with the keys of step.micro_batches, which are {keys} in this process.")
        return {number: values[number] for number in self.micro_batches}

    def _call(self, function: Callable[[Any], T], batch: Any) -> T:
        with torch.no_grad(), self._context.autocast():
            return function(self._context.to_device(batch))

    def _copy_to_device(self, tensor: Tensor) -> Tensor:
        """Gives a tensor the same layout whether or not it has travelled, since the order of sums may follow that."""
        return tensor.detach().to(self._context.device, copy=True, memory_format=torch.contiguous_format)


class TrainingStep(Step):
    """A batch that is spread over the processes. All of them must call `map` and `gather`, in the same order."""

    number: int

    def __init__(
        self, task: Task, model: nn.Module, context: Context, micro_batches: dict[int, Any], number: int
    ) -> None:
        super().__init__(task, model, context, micro_batches)
        self.number = number
        self._seedings = 0

    def prepare(self) -> dict[int, Any]:
        self._seed_all_alike()
        prepared = super().prepare()
        self._check_all_reach("its end")
        return prepared

    def _map(self, function: Callable[[Any], T]) -> dict[int, T]:
        """Leaves the model's buffers as they were. Raises `Stopped` on all processes if any was asked to stop."""
        self._check_all_reach("step.map()")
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

    def _gather(self, values: dict[int, T]) -> dict[int, T]:
        self._check_all_reach("step.gather()")
        by_rank = self._context.ranks.all_gather_values(values)
        return {number: value for own in by_rank for number, value in own.items()}

    def _check_all_reach(self, place: str) -> None:
        """Refuses a user's `prepare_step` whose processes make different calls, and would wait for each other."""
        if not self._task.experiment.has_own_task or type(self._task).prepare_step is Task.prepare_step:
            return
        if others := set(self._context.ranks.all_gather_values(place)) - {place}:
            raise InputError(
                f"In the task's prepare_step(), one process has reached {place} and another {min(others)}. "
                "Every process must make the same calls in the same order, even one that has no micro-batch."
            )

    def _seed_all_alike(self) -> None:
        """Gives every process the same random numbers, whichever micro-batches it has computed."""
        self._context.seed(self._task.experiment.seed, "prepare", self.number, self._seedings)
        self._seedings += 1


class _WeightGuard(TorchFunctionMode):
    """Refuses any computation with the model's weights, which outside `map` would get other dropout and no gradient."""

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._model = model

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function.__name__ != "__get__":  # which reads an attribute, such as the device
            map_tensors((args, kwargs), self._refuse_weight)
        return function(*args, **kwargs or {})

    @contextlib.contextmanager
    def lifted(self) -> Iterator[None]:
        """Allows the use of the weights, at their full speed, for as long as the block runs."""
        self.__exit__(None, None, None)
        try:
            yield
        finally:
            self.__enter__()

    def _refuse_weight(self, tensor: Tensor) -> Tensor:
        weights = self._model.named_parameters() if isinstance(tensor, nn.Parameter) else ()
        if name := next((name for name, weight in weights if weight is tensor), None):
            raise InputError(
                f"The task's prepare_step() uses the weight {name} outside step.map(). Run the model only in there. "
                "A weight that should train, such as a temperature, belongs in forward()."
            )
        return tensor


def seed_dropout(context: Context, seed: int, step: int, micro_batch: int) -> None:
    """Seeds a pass over one micro-batch, so that every pass over it in that step draws the same random numbers."""
    context.seed(seed, "dropout", step, micro_batch)
