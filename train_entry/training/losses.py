"""Checks the sums and counts of a task's loss terms, and turns them into the losses that are reported."""

import math
from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from train_entry.errors import InputError, TrainingError


class NotFinite(TrainingError):
    """A loss or a gradient is NaN or infinite."""

    def __init__(self, what: str, step: int, precision: str) -> None:
        remedies = "a lower optimizer.lr, warm-up, or train.clip_norm"
        advice = f"Try {remedies}."
        if precision == "fp16":
            advice = (
                "fp16 holds no number above 65,504, which the activations of models such as T5 pass. "
                f"Set train.precision: bf16. If that fails too, try {remedies}."
            )
        super().__init__(
            f"The {what} is not finite at step {step}, so training stopped and the last good checkpoint is kept. "
            + advice
        )


def real_counts(counts: Mapping[str, Any]) -> dict[str, float]:
    """Returns what a task's `counts` gave as plain numbers, and refuses one that no sum can be divided by."""
    numbers = {term: float(count) for term, count in counts.items()}
    for term, count in numbers.items():
        if not 0 <= count < math.inf:
            raise InputError(f"The task's counts() gives {count} for {term!r}. Give a finite number, 0 or more.")
    # Fractions of 32 bits add up in 64 without rounding, so their total does not depend on the process count.
    return {term: count if count.is_integer() else float(np.float32(count)) for term, count in numbers.items()}


def mean_losses(
    weights: Mapping[str, float], sums: Mapping[str, float], counts: Mapping[str, float]
) -> dict[str, float]:
    """Returns the weighted `loss`, and the mean of each named term as <term>_loss. A term with no count is zero."""
    means = {term: sums[term] / counts[term] if counts.get(term) else 0.0 for term in weights}
    terms = {f"{term}_loss": mean for term, mean in means.items() if term != "loss"}
    return {"loss": sum(weights[term] * mean for term, mean in means.items())} | terms


def check_terms(terms: Collection[str], sums: Mapping[str, Any], counts: Collection[str]) -> None:
    """Refuses losses and counts from which nothing would be learnt: without any of `terms`, or a loss with no count."""
    for method, names in (("losses", sums), ("counts", counts)):
        if not any(term in names for term in terms):
            raise InputError(
                f"The task's {method}() gives the terms {list(names)}, and its loss_weights() {list(terms)}. "
                "Use the same names in counts(), losses() and loss_weights()."
            )
    for term in terms:
        if term in sums and term not in counts and sums[term] != 0:
            raise InputError(f"The task's losses() gives the term {term!r}, and its counts() does not. Add it there.")
