"""A user's own criterion."""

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
    """Gives the sum over the targets, from a criterion that gives each one's loss or their mean."""
    kind, arguments = import_object(path), checked_arguments(path, params, "model.criterion", "model.criterion_params")
    if "reduction" in inspect.signature(kind).parameters:
        arguments["reduction"] = "none"
    criterion = kind(**arguments)

    def total(output: Tensor, targets: Tensor) -> Tensor:
        if not targets.is_floating_point():  # labels that training never saw add no loss
            output, targets = output[targets >= 0], targets[targets >= 0]
        if hasattr(criterion, "to"):
            criterion.to(output.device)
        return criterion(output.float(), targets).mean() * targets.numel() if len(targets) else output.sum()

    return total
