"""The interface of an objective: the object in which a task with a head keeps its targets, its loss and its scores."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from torch import Tensor

from train_entry.cache.cached_map import CachedMap
from train_entry.data.streams import Examples, Stream
from train_entry.tasks.base import Statistics
from train_entry.tasks.encoded import ColumnMaker

InputEncoder = Callable[[Stream, ColumnMaker], CachedMap]
"""A function that returns the work of encoding a split's inputs, to which it adds the columns of the targets."""


@dataclass(frozen=True)
class Batch:
    """The model's inputs, the labels or numbers that it should give, and in distillation the teacher's logits."""

    inputs: Any
    labels: Tensor
    teacher: Tensor | None


class Objective(Protocol):
    """All that a task does with its targets. Each method serves the hook of `Task` that has the same name."""

    def encode(self, examples: Examples, training: bool, encode_inputs: InputEncoder) -> Any: ...

    def batch(self, data: Any, indices: np.ndarray, inputs: Any) -> Batch: ...

    def counts(self, batch: Batch) -> Mapping[str, float]: ...

    def losses(self, output: Tensor, batch: Batch, /) -> Mapping[str, Tensor]: ...

    def statistics(self, output: Tensor, batch: Batch, /) -> Statistics: ...

    def scores(self, statistics: Statistics) -> Mapping[str, float]: ...

    def predictions(self, output: Tensor, /) -> list[dict[str, Any]]: ...
