"""Gives a deferred base the vocabulary of its adapter. transformers' resizing would read each table whole."""

import copy
import functools
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import replace_tensors
from train_entry.models.export.row_blocks import blocks_of, by_rows


def resize_by_rows(model: Any, size: int) -> None:
    """Gives each tensor the shape that it has with `size` tokens. A new row is the mean of the others."""
    if size == len(model.get_input_embeddings().weight):
        return
    model.config.get_text_config().vocab_size = size
    with torch.device("meta"):
        larger = type(model)._from_config(copy.deepcopy(model.config)).state_dict()
    shapes = {tensor: larger[name].shape for name, tensor in model.state_dict(keep_vars=True).items() if name in larger}
    replace_tensors(model, lambda tensor: _resized(tensor, shapes.get(tensor, tensor.shape)))
    for module in model.modules():
        if isinstance(module, nn.Embedding):
            module.num_embeddings = len(module.weight)
        elif type(module) is nn.Linear:
            module.out_features = len(module.weight)


def _resized(tensor: Tensor, shape: torch.Size) -> Tensor:
    if tensor.shape == shape:
        return tensor
    old = tensor.detach()
    if shape[0] < len(old):
        return old[: shape[0]]
    if not isinstance(tensor, nn.Parameter):  # such as BART's bias of the logits, which is zero for a new token
        return nn.functional.pad(old, (0, shape[-1] - old.shape[-1]))

    @functools.cache
    def mean() -> Tensor:
        return (sum((block.float().sum(0) for block in blocks_of(old)), torch.zeros(())) / len(old)).to(old.dtype)

    added = (shape[0] - len(old), *shape[1:])
    if old.ndim == 1:
        return torch.cat([old, mean().expand(added)])
    return torch.cat([old, by_rows(added, old.dtype, lambda rows: mean().expand(added)[rows])])
