"""Applies `model.control`, which makes a run a baseline: a constant guess, or training on shuffled labels."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import nn

from train_entry.data.encoded import Column, ragged
from train_entry.errors import InputError
from train_entry.randomness import permutation

_ROWS_AT_ONCE = 65_536


def start_head(layer: nn.Linear | None, bias: Sequence[float], is_constant: bool) -> None:
    """Sets the bias of a new head. With `is_constant` it also zeroes the weights, so the head gives only that."""
    if layer is None or layer.bias is None:
        if is_constant:
            raise InputError("model.control: this model's head has no bias to hold a constant. Use task: probe.")
        return
    with torch.no_grad():
        layer.bias.copy_(torch.tensor(bias))
        if is_constant:
            layer.weight.zero_()


def shuffled_examples(count: int, seed: int) -> np.ndarray:
    """Returns, for each training example, the index of the one whose targets it gets."""
    return permutation(count, seed, "shuffled labels")


def shuffled_labels(labels: Column, seed: int, by_row: bool) -> Column:
    """Returns the column with its labels shuffled over all units. With `by_row`, a row's labels stay together."""
    order = shuffled_examples(len(labels), seed) if by_row else np.arange(len(labels))
    parts = np.split(order, range(_ROWS_AT_ONCE, len(order), _ROWS_AT_ONCE))
    codes = np.concatenate([labels.take(part).astype(np.int32) for part in parts])
    if not by_row:
        codes = codes[shuffled_examples(len(codes), seed)]
    return Column([ragged("labels", codes, labels.lengths[order])], "labels")
