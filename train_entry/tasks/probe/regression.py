"""Regression scores, from sums that merge over batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def moments(predicted: Tensor, targets: Tensor) -> Tensor:
    """Returns the sums of 1, x, y, xx, yy, xy and (x - y)², as (7, columns), from two (examples, columns)."""
    x, y = predicted.double(), targets.double()
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y) ** 2]).sum(1)


def regression_scores(sums: np.ndarray, columns: Sequence[str]) -> dict[str, float]:
    """Returns MSE, R² and Pearson's r, averaged over the columns, and each column's r, from summed `moments`."""
    _, x, y, xx, yy, xy, squared_error = sums / sums[0]
    variance_x, variance_y = _variance(x, xx), _variance(y, yy)
    pearson = (xy - x * y) / np.sqrt(variance_x * variance_y)
    means = {"mse": squared_error.mean(), "r2": (1 - squared_error / variance_y).mean(), "pearson": pearson.mean()}
    return means | {f"pearson_{column}": value for column, value in zip(columns, pearson, strict=True)}


def _variance(mean: np.ndarray, mean_square: np.ndarray) -> np.ndarray:
    """Returns NaN for a constant column, whose tiny variance from rounding would pass for a correlation."""
    variance = mean_square - mean * mean
    return np.where(variance > 1e-13 * mean_square, variance, np.nan)
