"""Saves a sharded transformers model as `save_pretrained` would, with one tensor after the other in memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from train_entry.distributed.deferred import values_of
from train_entry.distributed.tensor_header import header_for

MOST_BYTES_IN_A_FILE = 5 * 10**9


def save_sharded(model: Any, folder: Path) -> None:
    """Writes the config, the generation settings and the weights, in several files with an index if they are large."""
    model.save_pretrained(folder, state_dict={})
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    # The weights are deferred, so this only records how to give them the names and the shapes of the hub's files.
    tensors = revert_weight_conversion(model, _tensors_to_save(model))
    parts = _divide(tensors)
    names = [f"model-{number:05d}-of-{len(parts):05d}.safetensors" for number in range(1, len(parts) + 1)]
    files = dict(zip(names if len(parts) > 1 else [SAFE_WEIGHTS_NAME], parts, strict=True))
    for name, part in files.items():
        _write(part, folder / name)
    if len(files) > 1:
        sizes = {
            "total_parameters": model.num_parameters(),
            "total_size": sum(each.nbytes for each in tensors.values()),
        }
        index = {"metadata": sizes, "weight_map": {key: name for name, part in files.items() for key in part}}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def _tensors_to_save(model: Any) -> dict[str, Tensor]:
    """Leaves out the further names of tied weights, which transformers restores when it loads them."""
    tensors = model.state_dict(keep_vars=True)
    ties = model.all_tied_weights_keys.items()
    left_out = {target for target, source in ties if tensors.get(target) is tensors.get(source)}
    left_out.update(model._keys_to_ignore_on_save or ())
    return {name: tensor.detach() for name, tensor in tensors.items() if name not in left_out}


def _divide(tensors: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
    parts: list[dict[str, Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room or not parts:
            parts.append({})
            room = MOST_BYTES_IN_A_FILE
        parts[-1][name] = tensor
        room -= tensor.nbytes
    return parts


def _write(tensors: Mapping[str, Tensor], path: Path) -> None:
    header, places = header_for(tensors, format="pt")
    with path.open("wb") as file:
        file.write(header)
        # Matrices come in the order of their blocks, and the vectors of all blocks are gathered together.
        for name in sorted(places, key=lambda name: tensors[name].ndim > 1):
            file.seek(len(header) + places[name].start)
            file.write(values_of(tensors[name]).cpu().reshape(-1).view(torch.uint8).numpy().data)
