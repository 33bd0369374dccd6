"""Loss, scores and predictions for tasks that choose one of several labels.

Logits are (units, labels) and label ids (units,). A negative id stands for a label that the model does not have.
"""

import math
from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import functional

from train_entry.data.labels import Labels
from train_entry.tasks.base import Statistics

UNSEEN = "(not in training)"
"""What a report calls the labels that the model does not have."""


def count_known(labels: Tensor) -> int:
    return int((labels >= 0).sum())


def cross_entropy_sum(logits: Tensor, labels: Tensor, weights: Tensor | None = None) -> Tensor:
    return functional.cross_entropy(logits.float(), labels.clamp(min=-1), weights, ignore_index=-1, reduction="sum")


def class_statistics(logits: Tensor, labels: Tensor) -> Statistics:
    """Counts each pair of a gold label and a predicted one."""
    return {"confusion": Counter(zip(labels.tolist(), logits.argmax(-1).tolist(), strict=True))}


def class_scores(statistics: Statistics) -> dict[str, float]:
    """Returns accuracy, Matthews correlation, and macro F1 over the labels that are in the data or are predicted."""
    gold, predicted, correct = _margins(statistics["confusion"])
    f1 = [2 * correct[label] / (gold[label] + predicted[label]) for label in sorted(gold | predicted)]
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
    """Returns precision, recall, F1 and support. A ratio of nothing is 0."""
    ratios = {"precision": (correct, predicted), "recall": (correct, gold), "f1": (2 * correct, gold + predicted)}
    return {name: part / whole if whole else 0.0 for name, (part, whole) in ratios.items()} | {"support": int(gold)}


def class_predictions(logits: Tensor, labels: Labels) -> list[dict[str, Any]]:
    """Returns each unit's most likely label and its probability."""
    probabilities, choices = logits.float().softmax(-1).max(-1)
    pairs = zip(choices.tolist(), probabilities.tolist(), strict=True)
    return [{"prediction": labels.value(choice), "probability": probability} for choice, probability in pairs]


def _margins(confusion: Counter[tuple[int, int]]) -> tuple[Counter[int], Counter[int], Counter[int]]:
    """Returns how often each label is the gold one, the predicted one, and both."""
    gold, predicted, correct = Counter[int](), Counter[int](), Counter[int]()
    for (label, choice), count in confusion.items():
        gold[label] += count
        predicted[choice] += count
        correct[label] += count * (label == choice)
    return gold, predicted, correct
