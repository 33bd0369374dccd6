"""Sizes a new head to its targets. Fine-tuning hardly moves a weight, so the usual size would never reach thousands."""

import math

from train_entry.data.streams import Stream
from train_entry.tasks.numbers.targets import target_means

_USUAL_SPREADS = (0.1, 3.0)
"""The standard deviations that a head of the usual size learns well."""


def head_scales(examples: Stream) -> list[float]:
    """Returns what a new head's weights are multiplied by for each target column: 1, or an unusual spread."""

    def spreads() -> list[float]:
        means = target_means(examples)
        sums = [
            [math.fsum((each.target[index] - mean) ** 2 for each in chunk) for index, mean in enumerate(means)]
            for chunk in examples.chunks(32)
        ]
        return [math.sqrt(math.fsum(column) / len(examples)) for column in zip(*sums, strict=True)]

    least, most = _USUAL_SPREADS
    found = examples.remembered("target-spreads", spreads)
    return [spread if spread > most or 0 < spread < least else 1.0 for spread in found]
