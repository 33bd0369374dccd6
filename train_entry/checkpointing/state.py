"""The state of a model and its optimizer as named tensors, with a JSON layout for all that is no tensor.

A piece of a sharded tensor is stored flat, under the tensor's name and the position of its first value: `name@start`.
"""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from train_entry.distributed.model_state import ModelState
from train_entry.distributed.sharding.layout import ShardRange

MODEL_PREFIX = "model/"


def named_weights(model: ModelState) -> dict[str, Tensor]:
    """Returns the model's own tensors, or this rank's pieces of them, under their names in a checkpoint."""
    return {MODEL_PREFIX + name: tensor for name, tensor in model.tensors().items()}


def named_ranges(model: ModelState) -> dict[str, ShardRange]:
    """Returns where each piece among `named_weights` lies in its weight."""
    return {MODEL_PREFIX + name: each for name, each in model.shard_ranges().items()}


def flatten_state(model: ModelState, optimizer: torch.optim.Optimizer) -> tuple[dict[str, Tensor], Any]:
    """Returns every tensor by its name, and the optimizer's `state_dict` with names in place of its tensors."""
    tensors = named_weights(model)
    return tensors, _flatten(optimizer.state_dict(), "optimizer", tensors)


def owner_of_state(name: str, weights: Sequence[str]) -> str | None:
    """Returns the parameter that owns the optimizer's tensor `name`, or None for a step count or any other tensor.

    `weights` has the parameters' names in the optimizer's order.
    """
    match = re.fullmatch(r"optimizer/state/(\d+)/(?!step$).+", name)
    return weights[int(match[1])] if match and int(match[1]) < len(weights) else None


def shard_ranges(model: ModelState, tensors: Mapping[str, Tensor], layout: Any) -> dict[str, ShardRange]:
    """Returns the range of each sharded tensor, among those that `flatten_state` gave with that layout."""
    ranges = named_ranges(model)
    if not ranges:
        return {}
    weights = dict(layout["dict"])["names"]
    owners = {name: owner_of_state(name, weights) for name in tensors}
    return ranges | {name: ranges[MODEL_PREFIX + weight] for name, weight in owners.items() if weight}


def pieces_to_store(
    tensors: Mapping[str, Tensor], ranges: Mapping[str, ShardRange], is_first: bool
) -> dict[str, Tensor]:
    """Returns what a rank writes, by its names in the file. The first rank also writes the tensors that are whole."""
    whole = {name: tensor for name, tensor in tensors.items() if is_first and name not in ranges}
    # A tensor without any values must still have its type in some file.
    own = {name: each for name, each in ranges.items() if tensors[name].numel() or (is_first and 0 in each.shape)}
    return whole | {f"{name}@{each.start}": tensors[name] for name, each in own.items()}


def split_name(stored_name: str) -> tuple[str, int | None]:
    """Returns a stored tensor's own name, and the start of the piece, which is None for a whole tensor."""
    name, _, start = stored_name.rpartition("@")
    return (name, int(start)) if name and start.isdecimal() else (stored_name, None)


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
