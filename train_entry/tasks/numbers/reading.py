"""Checks and measures the numbers in the columns `data.targets`. This module imports no torch."""

import math
from collections.abc import Callable, Iterator, Sequence

from train_entry.config.loop import Mode
from train_entry.data.streams import Stream
from train_entry.errors import InputError, quoted
from train_entry.tasks.specs import Splits, TaskSpec, choosing_examples

_CORRELATIONS = ("pearson", "spearman")


def number_metric_modes(columns: Sequence[str]) -> dict[str, Mode]:
    """Returns the metrics of a task that predicts these columns."""
    maximized = ["r2", *_CORRELATIONS, *(f"{name}_{column}" for name in _CORRELATIONS for column in columns)]
    return {"mse": "min", "mae": "min", **dict.fromkeys(maximized, "max")}


def check_targets_vary(spec: TaskSpec, splits: Splits) -> None:
    """Refuses a metric that divides by the variance of a target column, where that column is constant."""
    metric, (split, examples) = spec.experiment.metric_and_source[0], choosing_examples(spec, splits)
    for index, column in enumerate(spec.data_keys.targets):
        needs_variance = number_metric_modes([column]).get(metric.removeprefix("train_")) == "max"
        if examples and needs_variance and _is_constant(example.targets[index] for example in examples):
            raise InputError(
                f"validation.metric: {metric} is undefined, because the column {quoted(column)} has the same "
                f"value in every {split} row. Choose another metric, such as mse, or remove the column."
            )


def means_and_spreads(examples: Stream) -> list[list[float]]:
    """Returns the mean of each target column, and the standard deviation of each."""

    def compute() -> list[list[float]]:
        means = _column_means(examples, lambda target, index: target)
        variances = _column_means(examples, lambda target, index: (target - means[index]) ** 2)
        return [means, list(map(math.sqrt, variances))]

    return list(examples.remembered("target-means-and-spreads", compute))


def _column_means(examples: Stream, term: Callable[[float, int], float]) -> list[float]:
    """Returns each target column's mean of `term`, which takes a number and the index of its column."""
    sums = []
    for chunk in examples.chunks(32):
        columns = enumerate(zip(*(example.targets for example in chunk), strict=True))
        sums.append([math.fsum(term(target, index) for target in column) for index, column in columns])
    return [math.fsum(column) / len(examples) for column in zip(*sums, strict=True)]


def _is_constant(values: Iterator[float]) -> bool:
    first = next(values)
    return all(value == first for value in values)
