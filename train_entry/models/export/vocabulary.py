"""Gives a deferred base the vocabulary of its adapter. transformers' resizing would read each table whole."""

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import replace_tensors
from train_entry.models.export.row_blocks import blocks_of, by_rows


@contextlib.contextmanager
def narrow_tables(model: Any) -> Iterator[None]:
    """Has the block resize tables of one column in place of the real ones, which then get as many rows.

    So the model's own code still decides which tables grow, what is tied, and which bias a new token has.
    """
    size = len(model.get_input_embeddings().weight)
    weights = {weight for weight in model.parameters() if weight.ndim == 2 and len(weight) == size}
    weights |= {module.weight for module in model.modules() if isinstance(module, nn.Embedding)}
    tables = {name: weight for name, weight in model.named_parameters(remove_duplicate=False) if weight in weights}
    replace_tensors(model, lambda each: torch.zeros(len(each), 1, dtype=each.dtype) if each in weights else each)
    yield
    resized = {}
    for name, table in tables.items():
        narrow, module = model.get_parameter(name), model.get_submodule(name.rpartition(".")[0])
        resized[narrow] = _with_rows(table.detach(), len(narrow))
        if isinstance(module, nn.Linear):  # a head, which was built anew
            module.in_features = table.shape[1]
    replace_tensors(model, lambda tensor: resized.get(tensor, tensor))


def _with_rows(table: Tensor, count: int) -> Tensor:
    """Returns the table with `count` rows, deferred. A new one is the mean of the others."""
    if count <= len(table):
        return table if count == len(table) else table[:count]

    @functools.cache
    def mean() -> Tensor:
        total = sum((block.float().sum(0) for block in blocks_of(table)), torch.zeros(()))
        return (total / len(table)).to(table.dtype)

    added = (count - len(table), table.shape[1])
    return torch.cat([table, by_rows(added, table.dtype, lambda rows: mean().expand(added)[rows])])
