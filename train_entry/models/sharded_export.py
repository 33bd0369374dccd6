"""Saves a sharded transformers model as `save_pretrained` would, with only one tensor at a time in memory."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import split_state_dict_into_shards_factory
from torch import Tensor
from transformers.core_model_loading import revert_weight_conversion
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from train_entry.distributed.tensor_header import header_for
from train_entry.models.export.row_blocks import blocks_of
from train_entry.models.rounding import with_rounded_matrices

MOST_BYTES_IN_A_FILE = 5 * 10**9


def save_sharded(model: Any, folder: Path, rounds: bool = False) -> None:
    """Writes the config, the generation settings and the weights, in several files with an index if they are large.

    With `rounds`, the matrices are written in bf16.
    """
    model.save_pretrained(folder, state_dict={})
    (folder / SAFE_WEIGHTS_NAME).unlink(missing_ok=True)
    tensors = tensors_to_save(model)
    write_weights(model, with_rounded_matrices(model, tensors) if rounds else tensors, folder)


def write_weights(model: Any, tensors: dict[str, Tensor], folder: Path) -> None:
    """Writes the model's tensors as the hub's files have them, in several files with an index if they are large."""
    # The weights are deferred, so this only records how to give them the names and the shapes of those files.
    tensors = revert_weight_conversion(model, tensors)
    split = split_state_dict_into_shards_factory(
        tensors,
        get_storage_size=lambda tensor: tensor.nbytes,
        filename_pattern="model{suffix}.safetensors",
        max_shard_size=MOST_BYTES_IN_A_FILE,
    )
    for file, names in split.filename_to_tensors.items():
        _write({name: tensors[name] for name in names}, folder / file)
    if split.is_sharded:
        sizes = split.metadata | {"total_parameters": model.num_parameters()}
        index = {"metadata": sizes, "weight_map": split.tensor_to_filename}
        (folder / SAFE_WEIGHTS_INDEX_NAME).write_text(json.dumps(index, indent=2, sort_keys=True) + "\n")


def tensors_to_save(model: Any) -> dict[str, Tensor]:
    """Returns the state dict with each tied weight under one name. transformers restores the others on loading."""
    tensors = model.state_dict(keep_vars=True)
    ties = model.all_tied_weights_keys.items()
    left_out = {target for target, source in ties if tensors.get(target) is tensors.get(source)}
    left_out.update(model._keys_to_ignore_on_save or ())
    return {name: tensor.detach() for name, tensor in tensors.items() if name not in left_out}


def _write(tensors: Mapping[str, Tensor], path: Path) -> None:
    header, places = header_for(tensors, format="pt")
    with path.open("wb") as file:
        file.write(header)
        # Matrices come in the order of their blocks, and the vectors of all blocks are gathered together.
        for name in sorted(places, key=lambda name: tensors[name].ndim > 1):
            file.seek(len(header) + places[name].start)
            for block in blocks_of(tensors[name]):
                file.write(block.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
