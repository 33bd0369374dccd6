"""Adapts a user's own criterion, named in `model.criterion`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from train_entry.config.plugins import checked_arguments
from train_entry.errors import InputError
from train_entry.importing import import_object

_FOR_NUMBERS = (nn.MSELoss, nn.L1Loss, nn.SmoothL1Loss, nn.HuberLoss, nn.BCELoss, nn.BCEWithLogitsLoss)


def check_takes_labels(path: str, advice: str) -> None:
    """Refuses torch's criteria that compare numbers, which would take a label's index for its value."""
    if import_object(path) in _FOR_NUMBERS:
        raise InputError(f"model.criterion: {path} compares numbers, and this task chooses one label. {advice}")


def own_criterion(path: str, params: dict[str, Any]) -> Callable[[Tensor, Tensor], Tensor]:
    """Returns a function that sums the loss over the targets, whether the criterion gives each loss or their mean."""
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
