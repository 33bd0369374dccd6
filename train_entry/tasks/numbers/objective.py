"""The objective of a head that predicts numbers. Predictions and targets are (examples, columns)."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.data.encoded import Arrays, Column, Table
from train_entry.data.streams import Examples, Stream
from train_entry.tasks.base import HeadTask, Statistics
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.numbers.reading import means_and_spreads
from train_entry.tasks.objective import Batch, Objective, own_criterion
from train_entry.tasks.row_examples import RowExample

_LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}
_USUAL_SPREADS = (0.1, 3.0)
"""The least and the greatest standard deviation of targets that a head of the usual size learns well."""


class NumberObjective(Objective):
    """Gives the targets, the loss, the scores and the predictions for the columns `data.targets`."""

    def __init__(self, task: HeadTask) -> None:
        self.task = task
        self._columns: list[str] = task.data_keys.targets

    def fit(self, train: Examples) -> None:
        """Measures the training targets, so that a new head can start at their means and on their scale."""
        self.first_bias, self._spreads = means_and_spreads(self.task.as_stream(train))

    def start_head(self, layer: nn.Linear | None) -> None:
        """Also scales the weights to targets of an unusual spread, since fine-tuning hardly moves them."""
        super().start_head(layer)
        if layer is not None:
            least, most = _USUAL_SPREADS
            scales = [spread if spread > most or 0 < spread < least else 1.0 for spread in self._spreads]
            layer.weight.detach().mul_(torch.tensor(scales)[:, None])

    def encode(self, examples: Stream) -> EncodedSplit:
        unknown = [0.0] * len(self._columns)

        def column(chunk: list[RowExample]) -> Arrays:
            return {"targets": np.array([example.targets or unknown for example in chunk], np.float32)}

        return EncodedSplit(self.task.encoding(examples, column))

    def shuffle_targets(self, table: Table) -> None:
        shuffled = table["targets"].take(self._shuffled_order(len(table)))
        table.columns["targets"] = Column([{"targets": shuffled}], "targets")

    def batch(self, data: EncodedSplit, indices: np.ndarray, inputs: Any) -> Batch:
        return Batch(inputs, torch.from_numpy(data.table["targets"].take(indices)), None)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.labels.numel()}

    def losses(self, predicted: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._criterion(predicted.float(), batch.labels)}

    def statistics(self, predicted: Tensor, batch: Batch) -> Statistics:
        return {"values": [torch.stack([predicted.double(), batch.labels.double()])]}

    def scores(self, statistics: Statistics) -> dict[str, float]:
        """Returns MSE, MAE, R², Pearson's r and Spearman's rho as means over the columns, and each one's r and rho."""
        predicted, targets = np.concatenate(statistics["values"], axis=1)
        squared_error = np.square(predicted - targets).mean(0)
        r2 = 1 - squared_error / _variance(targets)
        scores = {"mse": squared_error.mean(), "mae": np.abs(predicted - targets).mean(), "r2": r2.mean()}
        pearson = _correlation(predicted, targets)
        spearman = _correlation(np.apply_along_axis(_ranks, 0, predicted), np.apply_along_axis(_ranks, 0, targets))
        for name, values in (("pearson", pearson), ("spearman", spearman)):
            scores[name] = values.mean()
            scores |= {f"{name}_{column}": value for column, value in zip(self._columns, values, strict=True)}
        return scores

    def predictions(self, predicted: Tensor) -> list[dict[str, Any]]:
        return [{"prediction": dict(zip(self._columns, row, strict=True))} for row in predicted.tolist()]

    def reference(self, data: EncodedSplit, index: int) -> dict[str, float]:
        return dict(zip(self._columns, data.table["targets"].take(np.array([index]))[0].tolist(), strict=True))

    @functools.cached_property
    def _criterion(self) -> Callable[[Tensor, Tensor], Tensor]:
        keys = self.task.model_keys
        if keys.criterion in _LOSSES:
            return functools.partial(_LOSSES[keys.criterion], reduction="sum")
        return own_criterion(keys.criterion, keys.criterion_params)


def _variance(columns: np.ndarray) -> np.ndarray:
    """Returns each column's variance. It is NaN for a constant one, whose rounding errors would seem to correlate."""
    variance = columns.var(0)
    return np.where(variance > 1e-13 * np.square(columns).mean(0), variance, np.nan)


def _correlation(first: np.ndarray, second: np.ndarray) -> Any:
    """Returns Pearson's r between each column of `first` and the same one of `second`."""
    covariance = ((first - first.mean(0)) * (second - second.mean(0))).mean(0)
    return covariance / np.sqrt(_variance(first) * _variance(second))


def _ranks(values: np.ndarray) -> Any:
    """Returns each value's rank. Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    return (np.cumsum(counts) - (counts - 1) / 2)[places]
