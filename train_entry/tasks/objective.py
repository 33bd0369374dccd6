"""The base of the objectives: the objects in which a `HeadTask` keeps its targets, its loss and its scores."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn

from train_entry.config.plugins import checked_arguments
from train_entry.data.encoded import Table
from train_entry.data.streams import Stream
from train_entry.errors import InputError
from train_entry.importing import import_object
from train_entry.randomness import permutation
from train_entry.tasks.base import HeadTask, Statistics
from train_entry.tasks.encoded import EncodedSplit

_FOR_NUMBERS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


@dataclass(frozen=True)
class Batch:
    """The model's inputs, the labels or numbers that it should give, and in distillation the teacher's logits."""

    inputs: Any
    labels: Tensor
    teacher: Tensor | None


class Objective(Protocol):
    """All that a task does with its targets. A method without a docstring serves the `Task` hook of the same name."""

    task: HeadTask
    first_bias: Sequence[float] = ()
    """The bias with which a new head should start. It is empty where zero will do."""

    def encode(self, examples: Stream) -> EncodedSplit: ...

    def shuffle_targets(self, table: Table) -> None:
        """Replaces the table's targets by shuffled ones, for `model.control: shuffled_labels`."""

    def batch(self, data: Any, indices: np.ndarray, inputs: Any) -> Batch: ...

    def counts(self, batch: Batch) -> Mapping[str, float]: ...

    def losses(self, output: Tensor, batch: Batch, /) -> Mapping[str, Tensor]: ...

    def statistics(self, output: Tensor, batch: Batch, /) -> Statistics: ...

    def scores(self, statistics: Statistics) -> Mapping[str, float]: ...

    def predictions(self, output: Tensor, /) -> list[dict[str, Any]]: ...

    def reference(self, data: Any, index: int) -> Any:
        """Returns the `prediction` that would be right for an example."""

    def loss_weights(self, done: float | None) -> dict[str, float]:
        return {"loss": 1.0}

    def report(self, statistics: Statistics) -> dict[str, Any]:
        """Returns each label's scores as `report`, and perhaps a matrix as `confusion`, for `evaluate --report`."""
        return {}

    def start_head(self, layer: nn.Linear | None) -> None:
        """Gives a new head the `first_bias`. A constant control gets zero weights too, so it gives only that."""
        is_constant = self.task.model_keys.is_constant
        if layer is None or layer.bias is None:
            if is_constant:
                raise InputError("model.control: this model's head has no bias to hold a constant. Use task: probe.")
            return
        with torch.no_grad():
            layer.bias.copy_(torch.tensor(self.first_bias))
            if is_constant:
                layer.weight.zero_()

    def _shuffled_order(self, count: int) -> np.ndarray:
        return permutation(count, self.task.experiment.seed, "shuffled labels")


def check_takes_labels(path: str, advice: str) -> None:
    """Refuses torch's criteria that compare numbers, which would take a label's index for its value."""
    if import_object(path) in _FOR_NUMBERS:
        raise InputError(f"model.criterion: {path} compares numbers, and this task chooses one label. {advice}")


def own_criterion(path: str, params: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function that sums a user's criterion over the targets, whether it gives each loss or their mean."""
    criterion_class = import_object(path)
    arguments = checked_arguments(path, params, "model.criterion", "model.criterion_params")
    if "reduction" in inspect.signature(criterion_class).parameters:
        arguments["reduction"] = "none"
    criterion = criterion_class(**arguments)

    def loss_sum(output: Tensor, targets: Tensor) -> Tensor:
        if not targets.is_floating_point():  # labels that training never saw add no loss
            output, targets = output[targets >= 0], targets[targets >= 0]
        if hasattr(criterion, "to"):
            criterion.to(output.device)
        if not len(targets):
            return output.sum()  # zero, and still part of the graph
        return criterion(output.float(), targets).mean() * targets.numel()

    return loss_sum
