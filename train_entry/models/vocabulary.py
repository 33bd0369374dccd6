"""Applies `model.added_tokens` to a model's embeddings and to its head."""

from typing import Any

import torch
from torch import nn


def vocabulary_size(model: Any) -> int:
    """Returns the number of rows in the model's table of tokens."""
    return len(model.get_input_embeddings().weight)


def grow_vocabulary(model: Any, size: int) -> None:
    """Gives the model rows for `size` tokens, if it has fewer. New rows lie near the mean of the others."""
    missing = size - vocabulary_size(model)
    if missing <= 0:
        return
    head = model.get_output_embeddings()
    own_rows = None if head is None or head.weight is model.get_input_embeddings().weight else head.weight.detach()
    model.resize_token_embeddings(size)
    head = model.get_output_embeddings()
    # Resizing ties the head wherever the config says so, even one that came with weights of its own, as Flan-T5's.
    if own_rows is not None and head.weight is model.get_input_embeddings().weight:
        head.weight = nn.Parameter(torch.cat([own_rows, own_rows.mean(0).expand(missing, -1)]))
