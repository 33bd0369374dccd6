"""Checks and measures the numbers in the columns `data.targets`. This module imports no torch."""

import math
from collections.abc import Iterator, Sequence

from train_entry.config.loop import Mode
from train_entry.data.streams import Stream
from train_entry.errors import InputError, quoted
from train_entry.tasks.base import Splits

_CORRELATIONS = ("pearson", "spearman")


def number_metric_modes(columns: Sequence[str]) -> dict[str, Mode]:
    """Returns the metrics of a task that predicts these columns."""
    maximized = ["r2", *_CORRELATIONS, *(f"{name}_{column}" for name in _CORRELATIONS for column in columns)]
    return {"mse": "min", "mae": "min", **dict.fromkeys(maximized, "max")}


def check_targets_vary(metric: str, columns: Sequence[str], splits: Splits) -> None:
    """Refuses a metric that divides by the variance of a target column, where that column is constant."""
    split, examples = ("training", splits.train) if metric.startswith("train_") else ("validation", splits.val)
    for index, column in enumerate(columns):
        needs_variance = number_metric_modes([column]).get(metric.removeprefix("train_")) == "max"
        if examples and needs_variance and _is_constant(example.target[index] for example in examples):
            raise InputError(
                f"validation.metric: {metric} is undefined, because the column {quoted(column)} has the same "
                f"value in every {split} row. Choose another metric, such as mse, or remove the column."
            )


def target_means(examples: Stream) -> list[float]:
    """Returns the mean of each target column, from examples that have a list in `target`."""

    def compute() -> list[float]:
        sums = [
            list(map(math.fsum, zip(*(each.target for each in chunk), strict=True))) for chunk in examples.chunks(32)
        ]
        return [math.fsum(column) / len(examples) for column in zip(*sums, strict=True)]

    return list(examples.remembered("target-means", compute))


def target_spreads(examples: Stream) -> list[float]:
    """Returns the standard deviation of each target column."""

    def compute() -> list[float]:
        means = target_means(examples)
        sums = [
            [math.fsum((each.target[index] - mean) ** 2 for each in chunk) for index, mean in enumerate(means)]
            for chunk in examples.chunks(32)
        ]
        return [math.sqrt(math.fsum(column) / len(examples)) for column in zip(*sums, strict=True)]

    return list(examples.remembered("target-spreads", compute))


def _is_constant(values: Iterator[float]) -> bool:
    first = next(values)
    return all(value == first for value in values)
