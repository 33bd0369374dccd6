"""Applies `model.added_tokens` to a model's embeddings and to its head."""

from typing import Any

import torch
from torch import nn


def vocabulary_size(model: Any) -> int:
    """Returns the number of rows in the model's table of tokens."""
    return len(model.get_input_embeddings().weight)


def grow_vocabulary(model: Any, size: int, keeps_tables_apart: bool = True) -> None:
    """Gives the model rows for `size` tokens, if it has fewer. New rows lie near the mean of the others.

    transformers' resizing ties weights that were apart: Flan-T5's head, the embeddings of an untied BART's encoder and
    decoder, and an untied BERT's biases. This unties them again, or only the head if not `keeps_tables_apart`.
    """
    old_size, table, head = vocabulary_size(model), model.get_input_embeddings().weight, model.get_output_embeddings()
    if size <= old_size:
        return
    modules = dict(model.named_modules(remove_duplicate=False))
    before = {name: each for name, each in _weights(model).items() if each.shape[:1] == (old_size,)}
    model.resize_token_embeddings(size)

    after = _weights(model)
    grown: dict[nn.Parameter, nn.Parameter] = {}
    for name, weight in before.items():
        is_newly_tied = any(after[other] is after[name] and before[other] is not weight for other in before)
        if weight is table or not is_newly_tied or not (keeps_tables_apart or weight is head.weight):
            continue
        owner, _, attribute = name.rpartition(".")
        if isinstance(modules[owner], nn.Embedding):  # whose place the model's one table has taken
            modules[owner].num_embeddings = size
            model.set_submodule(owner, modules[owner])
        rows = weight.detach()
        new_rows = rows.mean(0).expand(size - old_size, *rows.shape[1:])
        grown.setdefault(weight, nn.Parameter(torch.cat([rows, new_rows])))
        setattr(model.get_submodule(owner), attribute, grown[weight])


def _weights(model: nn.Module) -> dict[str, nn.Parameter]:
    return dict(model.named_parameters(remove_duplicate=False))
