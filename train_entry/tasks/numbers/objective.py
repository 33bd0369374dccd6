"""The objective of a head that predicts numbers. Predictions and targets are (examples, columns)."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.data.encoded import Arrays
from train_entry.data.streams import Examples
from train_entry.tasks.base import Statistics, StreamingSpec
from train_entry.tasks.controls import shuffled_examples
from train_entry.tasks.criteria import own_criterion
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.numbers.reading import target_means
from train_entry.tasks.objective import Batch, InputEncoder

_LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}


@dataclass(frozen=True)
class NumberSplit(EncodedSplit):
    """A split with the column `targets`."""

    shuffled_order: np.ndarray | None
    """For each example, the one whose targets it gets, in the training data of `model.control: shuffled_labels`."""


class NumberObjective:
    """Gives the targets, the loss, the scores and the predictions for the columns `data.targets`.

    An example has its numbers in `target`, which is None if it has none.
    """

    first_bias: Sequence[float] = ()
    """The bias with which a new head should start. `fit` sets it to the targets' means."""

    def __init__(self, spec: StreamingSpec) -> None:
        self._spec = spec
        self._columns: list[str] = spec.data_keys.targets

    def fit(self, train: Examples) -> None:
        self.first_bias = target_means(self._spec.as_stream(train))

    def encode(self, examples: Examples, training: bool, encode_inputs: InputEncoder) -> NumberSplit:
        """Returns a split with its inputs and its targets."""
        spec, unknown = self._spec, [0.0] * len(self._columns)

        def column(chunk: list[Any]) -> Arrays:
            return {"targets": np.array([example.target or unknown for example in chunk], np.float32)}

        shuffles = training and spec.model_keys.control == "shuffled_labels"
        order = shuffled_examples(len(examples), spec.experiment.seed) if shuffles else None
        return NumberSplit(encode_inputs(spec.as_stream(examples), column), order)

    def batch(self, data: NumberSplit, indices: np.ndarray, inputs: Any) -> Batch:
        rows = indices if data.shuffled_order is None else data.shuffled_order[indices]
        return Batch(inputs, torch.from_numpy(data.table["targets"].take(rows)), None)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.labels.numel()}

    def losses(self, predicted: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._criterion(predicted.float(), batch.labels)}

    def statistics(self, predicted: Tensor, batch: Batch) -> Statistics:
        """Returns the sums of 1, x, y, xx, yy, xy, (x - y)² and |x - y|, and the values themselves for their ranks."""
        x, y = predicted.double(), batch.labels.double()
        terms = [torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y) ** 2, (x - y).abs()]
        return {"moments": torch.stack(terms).sum(1), "values": [torch.stack([x, y])]}

    def scores(self, statistics: Statistics) -> dict[str, float]:
        """Returns MSE, MAE, R², Pearson's r and Spearman's rho as means over the columns, and each one's r and rho."""
        _, x, y, xx, yy, xy, squared_error, absolute_error = statistics["moments"] / statistics["moments"][0]
        variance_x, variance_y = _variance(x, xx), _variance(y, yy)
        pearson = (xy - x * y) / np.sqrt(variance_x * variance_y)
        predicted, targets = np.concatenate(statistics["values"], axis=1)
        spearman = np.array(list(map(_rank_correlation, predicted.T, targets.T)))
        r2 = 1 - squared_error / variance_y
        scores = {"mse": squared_error.mean(), "mae": absolute_error.mean(), "r2": r2.mean()}
        for name, values in (("pearson", pearson), ("spearman", spearman)):
            scores[name] = values.mean()
            scores |= {f"{name}_{column}": value for column, value in zip(self._columns, values, strict=True)}
        return scores

    def predictions(self, predicted: Tensor) -> list[dict[str, Any]]:
        return [{"prediction": dict(zip(self._columns, row, strict=True))} for row in predicted.tolist()]

    @functools.cached_property
    def _criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        keys = self._spec.model_keys
        if keys.criterion in _LOSSES:
            return functools.partial(_LOSSES[keys.criterion], reduction="sum")
        return own_criterion(keys.criterion, keys.criterion_params)


def _variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Returns NaN for a constant column, whose tiny variance from rounding would pass for a correlation."""
    variance = mean_square - mean * mean
    return np.where(variance > 1e-13 * mean_square, variance, np.nan)


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    x, y = _centred_ranks(first), _centred_ranks(second)
    spread = np.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum() / spread) if spread else np.nan


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Returns the ranks less their mean. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (np.cumsum(counts) - (counts + len(values)) / 2)[places]
    return ranks
