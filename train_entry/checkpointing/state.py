"""The state of a model and its optimizer as named tensors, with a JSON layout for all that is no tensor."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.strategy import model_tensors

MODEL_PREFIX = "model/"


def named_weights(model: nn.Module) -> dict[str, Tensor]:
    """Returns the model's own tensors, under their names in a checkpoint."""
    return {MODEL_PREFIX + name: tensor for name, tensor in model_tensors(model).items()}


def flatten_state(model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], Any]:
    """Returns every tensor by its name, and the optimizer's `state_dict` with names in place of its tensors."""
    tensors = named_weights(model)
    return tensors, _flatten(optimizer.state_dict(), "optimizer", tensors)


def unflatten_state(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    """Returns the optimizer's `state_dict` from the layout that `flatten_state` gave. No tensor is copied."""
    match layout:
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return {key: unflatten_state(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(unflatten_state(items, tensors))
        case list():
            return [unflatten_state(item, tensors) for item in layout]
    return layout


def _flatten(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Adds the value's tensors to `tensors`. JSON has no tensors, tuples or integer keys, so each gets a tag."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[key, _flatten(item, f"{name}/{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_flatten(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value
