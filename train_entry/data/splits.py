"""Makes the training, validation and test splits from separate files, a column or a fraction."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from train_entry.config.loop import DataSection
from train_entry.config.mixture import SPLITS
from train_entry.data.streams import Division, Examples, Stream
from train_entry.errors import InputError
from train_entry.randomness import permutation


class Subset(Sequence[Any]):
    """A view of the examples at some indices, which loads none of them."""

    def __init__(self, whole: Examples, indices: np.ndarray) -> None:
        self.whole = whole
        self.indices = indices

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: Any) -> Any:
        return self.whole[int(self.indices[index])]


def split(
    config: DataSection, read: Callable[[Any, bool], Examples]
) -> tuple[Examples, Examples | None, Examples | None]:
    """Returns the training, validation and test examples. `read` is the task's method of that name.

    Test examples come only from a split column. `data.test` is not read here: it may have no labels, and training does
    not need it.
    """
    train, val, test = unchecked_split(config, read)
    for name, examples in (("train", train), ("val", val)):
        if examples is not None and not len(examples):
            if config.split_column:
                raise InputError(f"data.split_column: {config.train} has no row whose {config.split_column} is {name}.")
            raise InputError(f"data.{name}: {getattr(config, name)} has no examples.")
    return train, val, test or None


def unchecked_split(
    config: DataSection, read: Callable[[Any, bool], Examples]
) -> tuple[Examples, Examples | None, Examples | None]:
    """Returns the same without counting each split, for which a stream reads all its rows."""
    train = read(config.train, True)
    if config.val_fraction is not None:
        return *_by_fraction(train, config.val_fraction, config.split_seed), None
    if config.split_column is not None:
        train, val, test = _by_column(train)
        return train, val, test
    return train, read(config.val, True) if config.val else None, None


def is_held_out(count: int, fraction: float, seed: int) -> np.ndarray:
    """Tells for each of so many examples whether `data.val_fraction` takes it for validation."""
    chosen = np.zeros(count, bool)
    chosen[permutation(count, seed)[: _held_out_count(count, fraction)]] = True
    return chosen


def _held_out_count(count: int, fraction: float) -> int:
    return min(max(round(count * fraction), 1), count - 1)


def _by_column(examples: Examples) -> list[Examples]:
    def split_of(example: Any) -> str:
        if (name := getattr(getattr(example, "row", None), "split", None)) is None:
            raise InputError("data.split_column: this data has no named columns. Use data.val or data.val_fraction.")
        return str(name)

    if not isinstance(examples, Stream):
        return [[each for each in examples if split_of(each) == name] for name in SPLITS]
    division = Division("column", lambda rows: ((split_of(each), each) for each in rows))
    return [Stream(examples.source, division, name) for name in SPLITS]


def _by_fraction(examples: Examples, fraction: float, seed: int) -> tuple[Examples, Examples]:
    if len(examples) < 2:
        raise InputError("data.val_fraction: data.train has too few examples to hold some out.")
    if not isinstance(examples, Stream):
        is_val = is_held_out(len(examples), fraction, seed)
        return Subset(examples, np.flatnonzero(~is_val)), Subset(examples, np.flatnonzero(is_val))

    def assign(rows: Iterator[Any]) -> Iterator[tuple[str, Any]]:
        return zip(map(SPLITS.__getitem__, is_held_out(len(examples), fraction, seed).tobytes()), rows, strict=False)

    division = Division(["fraction", _held_out_count(len(examples), fraction), seed], assign)
    return Stream(examples.source, division, "train"), Stream(examples.source, division, "val")
