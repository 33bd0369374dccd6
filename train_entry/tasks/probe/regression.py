"""Regression scores, from sums that merge over batches."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor


def moments(predicted: Tensor, targets: Tensor) -> Tensor:
    """For each column."""
    x, y = predicted.double(), targets.double()
    return torch.stack([torch.ones_like(x), x, y, x * x, y * y, x * y, (x - y) ** 2]).sum(1)


def regression_scores(sums: np.ndarray, columns: Sequence[str]) -> dict[str, float]:
    _, x, y, xx, yy, xy, error = sums / sums[0]
    # Rounding can leave a constant column with a tiny variance, which would pass for a correlation.
    spread_x, spread_y = (np.where(ss - s * s > 1e-13 * ss, ss - s * s, np.nan) for s, ss in ((x, xx), (y, yy)))
    pearson = (xy - x * y) / np.sqrt(spread_x * spread_y)
    means = {"mse": error.mean(), "r2": (1 - error / spread_y).mean(), "pearson": pearson.mean()}
    return means | {f"pearson_{column}": value for column, value in zip(columns, pearson, strict=True)}
