"""Where the model and its batches live."""

import copy
import dataclasses
from collections.abc import Callable
from typing import Any

import torch

from train_entry.errors import InputError


def choose_device(name: str, local_rank: int, processes: int) -> torch.device:
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if device.index is not None and processes > 1:
        raise InputError(
            f"train.device: {processes} processes cannot share {name}. Use cuda, which gives each its own."
        )
    index = local_rank if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"train.device: cuda:{index} is needed, and torch sees {torch.cuda.device_count()} GPUs here. "
            "Use fewer processes, or train.device: cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def to_device(value: Any, device: torch.device) -> Any:
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=device.type == "cuda"))


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: map_tensors(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
