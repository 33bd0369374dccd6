"""Loss and scores for tasks that predict numbers. Predictions and targets are (examples, columns)."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.tasks.base import Statistics

LOSSES = {"mse": functional.mse_loss, "l1": functional.l1_loss}


def number_statistics(predicted: Tensor, targets: Tensor) -> Statistics:
    """Returns the sums of 1, x, y, xx, yy, xy, (x - y)² and |x - y|, and the values themselves for their ranks."""
    x, y = predicted.double(), targets.double()
    terms = [torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y) ** 2, (x - y).abs()]
    return {"moments": torch.stack(terms).sum(1), "values": [torch.stack([x, y])]}


def number_scores(statistics: Statistics, columns: Sequence[str]) -> dict[str, float]:
    """Returns MSE, MAE, R², Pearson's r and Spearman's rho as means over the columns, and each column's r and rho."""
    _, x, y, xx, yy, xy, squared_error, absolute_error = statistics["moments"] / statistics["moments"][0]
    variance_x, variance_y = _variance(x, xx), _variance(y, yy)
    pearson = (xy - x * y) / np.sqrt(variance_x * variance_y)
    predicted, targets = np.concatenate(statistics["values"], axis=1)
    spearman = np.array(list(map(_rank_correlation, predicted.T, targets.T)))
    scores = {"mse": squared_error.mean(), "mae": absolute_error.mean(), "r2": (1 - squared_error / variance_y).mean()}
    for name, values in (("pearson", pearson), ("spearman", spearman)):
        scores |= {name: values.mean()} | {f"{name}_{each}": value for each, value in zip(columns, values, strict=True)}
    return scores


def number_predictions(predicted: Tensor, columns: Sequence[str]) -> list[dict[str, Any]]:
    return [{"prediction": dict(zip(columns, row, strict=True))} for row in predicted.tolist()]


def _variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Returns NaN for a constant column, whose tiny variance from rounding would pass for a correlation."""
    variance = mean_square - mean * mean
    return np.where(variance > 1e-13 * mean_square, variance, np.nan)


def _rank_correlation(first: np.ndarray, second: np.ndarray) -> float:
    x, y = _centred_ranks(first), _centred_ranks(second)
    spread = np.sqrt((x * x).sum() * (y * y).sum())
    return float((x * y).sum() / spread) if spread else np.nan


def _centred_ranks(values: np.ndarray) -> np.ndarray:
    """Equal values share the mean of their ranks."""
    _, places, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: np.ndarray = (np.cumsum(counts) - (counts + len(values)) / 2)[places]
    return ranks
