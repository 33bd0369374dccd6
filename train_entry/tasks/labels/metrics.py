"""Scores of chosen labels, from their counts. This module imports no torch.

`statistics["confusion"]` counts each pair of a gold id and a predicted one. A negative id is a label that the model
does not have.
"""

import math
from collections import Counter
from typing import Any

from train_entry.data.labels.label_set import Labels
from train_entry.tasks.base import Statistics

UNSEEN = "(not in training)"
"""What a report calls the labels that the model does not have."""


def class_scores(statistics: Statistics) -> dict[str, float]:
    """Returns accuracy, Matthews correlation, and macro F1 over the labels that are in the data or are predicted."""
    gold, predicted, correct = _margins(statistics["confusion"])
    f1 = [label_scores(gold[each], predicted[each], correct[each])["f1"] for each in sorted(gold | predicted)]
    total = gold.total()

    def covariance(first: Counter[int], second: Counter[int], agreeing: int) -> int:
        return agreeing * total - sum(count * second[label] for label, count in first.items())

    spread = math.sqrt(covariance(gold, gold, total) * covariance(predicted, predicted, total))
    mcc = covariance(gold, predicted, correct.total()) / spread if spread else 0.0
    return {"accuracy": correct.total() / total, "f1": sum(f1) / len(f1), "mcc": mcc}


def class_report(statistics: Statistics, labels: Labels) -> dict[str, Any]:
    """Returns each label's scores, and the confusion matrix, which has a row for each gold label."""
    confusion: Counter[tuple[int, int]] = Counter()
    for (label, choice), count in statistics["confusion"].items():
        confusion[label if label >= 0 else len(labels), choice] += count
    gold, predicted, correct = _margins(confusion)
    ids, names = sorted(gold | predicted), [*labels.names, UNSEEN]
    return {
        "report": {names[each]: label_scores(gold[each], predicted[each], correct[each]) for each in ids},
        "confusion": [[confusion[label, choice] for choice in ids] for label in ids],
    }


def label_scores(gold: float, predicted: float, correct: float) -> dict[str, float]:
    """Returns precision, recall, F1 and support. A ratio whose denominator is 0 is 0."""
    ratios = {"precision": (correct, predicted), "recall": (correct, gold), "f1": (2 * correct, gold + predicted)}
    return {name: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()} | {"support": int(gold)}


def _margins(confusion: Counter[tuple[int, int]]) -> tuple[Counter[int], Counter[int], Counter[int]]:
    """Returns how often each label is the gold one, the predicted one, and both."""
    gold, predicted, correct = Counter[int](), Counter[int](), Counter[int]()
    for (label, choice), count in confusion.items():
        gold[label] += count
        predicted[choice] += count
        correct[label] += count * (label == choice)
    return gold, predicted, correct
