"""Training, validation and test examples, from separate files, a column or a fraction."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from train_entry.config.loop import DataSection
from train_entry.data.examples import Examples
from train_entry.errors import InputError
from train_entry.randomness import permutation


class Subset(Sequence[Any]):
    """Some of a sequence, without loading it."""

    def __init__(self, whole: Examples, indices: np.ndarray) -> None:
        self.whole = whole
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.whole[int(self.indices[index])]


def split(keys: DataSection, read: Callable[[Any], Examples]) -> tuple[Examples, Examples | None, Examples | None]:
    """`data.test` is not read here: it may have no labels, and training does not need it."""
    train = read(keys.train)
    val, test = read(keys.val) if keys.val else None, None
    if keys.val_fraction is not None:
        train, val = _by_fraction(train, keys.val_fraction, keys.split_seed)
    elif keys.split_column is not None:
        if getattr(getattr(train[0], "row", None), "split", None) is None:
            raise InputError("data.split_column: this data has no named columns. Use data.val or data.val_fraction.")
        train, val, test = ([each for each in train if each.row.split == name] for name in ("train", "val", "test"))
    for name, examples in (("train", train), ("val", val)):
        if examples is not None and not len(examples):
            if keys.split_column:
                raise InputError(f"data.split_column: {keys.train} has no row whose {keys.split_column} is {name}.")
            raise InputError(f"data.{name}: {getattr(keys, name)} has no examples.")
    return train, val, test or None


def _by_fraction(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    if len(examples) < 2:
        raise InputError("data.val_fraction: data.train has too few examples to hold some out.")
    held = min(max(round(len(examples) * fraction), 1), len(examples) - 1)
    order = permutation(len(examples), seed)
    return Subset(examples, np.sort(order[held:])), Subset(examples, np.sort(order[:held]))
