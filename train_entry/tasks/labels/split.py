"""An encoded split with labels. A unit, which has one label, is a text or a word."""

import functools
import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.data.encoded import Arrays, Column, ragged
from train_entry.data.streams import Stream
from train_entry.tasks.encoded import ColumnMaker, EncodedSplit


@dataclass(frozen=True)
class LabelledSplit(EncodedSplit):
    """A split whose column `labels` has a code for each label. Codes are cached, as they do not depend on the model."""

    names: np.ndarray
    """For each code, the label's name, or None."""
    ids: np.ndarray
    """For each code, the label's id. It is negative where the model has no such label."""
    shuffle: Callable[[Column], Column] | None
    """What shuffles the codes, in the training data of `model.control: shuffled_labels`."""
    teacher: Column | None = None
    """The teacher's logits, one row for each unit, in a student's training data."""

    def codes(self, indices: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Returns the codes of the examples at `indices`, one after another, and how many each example has."""
        return self._codes.take(indices), self._codes.lengths[indices].astype(np.int64)

    def teacher_logits(self, indices: np.ndarray) -> Tensor | None:
        return None if self.teacher is None else torch.from_numpy(self.teacher.take(indices))

    @functools.cached_property
    def _codes(self) -> Column:
        return self.shuffle(self.table["labels"]) if self.shuffle else self.table["labels"]


def label_coder(examples: Stream, gold: Callable[[Any], Sequence[str | None]]) -> ColumnMaker:
    """Returns what makes the column `labels`. A code is a label's place in the split's survey, and None is last."""
    codes = {label: code for code, label in enumerate([*examples.survey.labels, None])}

    def column(chunk: list[Any]) -> Arrays:
        labels = list(map(gold, chunk))
        values = np.fromiter(map(codes.__getitem__, itertools.chain.from_iterable(labels)), np.int64)
        return ragged("labels", values, np.array(list(map(len, labels))))

    return column
