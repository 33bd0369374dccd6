"""Loss, scores and predictions for tasks that choose one of several labels.

Logits are (units, labels) and label ids (units,). A negative id stands for a label that the model does not have.
"""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import functional

from train_entry.data.labels import Labels
from train_entry.tasks.base import Statistics


def count_known(labels: Tensor) -> int:
    return int((labels >= 0).sum())


def cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels.clamp(min=-1), ignore_index=-1, reduction="sum")


def class_statistics(logits: Tensor, labels: Tensor) -> Statistics:
    """Counts, for each label, how often it is the gold label, the predicted one, and both."""
    gold, predicted = labels.tolist(), logits.argmax(-1).tolist()
    correct = Counter(label for label, choice in zip(gold, predicted, strict=True) if label == choice)
    return {"gold": Counter(gold), "predicted": Counter(predicted), "correct": correct}


def class_scores(statistics: Statistics) -> dict[str, float]:
    """Returns accuracy and macro F1. The latter is over the labels that occur in the data or in the predictions."""
    gold, predicted, correct = statistics["gold"], statistics["predicted"], statistics["correct"]
    f1 = [2 * correct[label] / (gold[label] + predicted[label]) for label in sorted(gold | predicted)]
    return {"accuracy": correct.total() / gold.total(), "f1": sum(f1) / len(f1)}


def class_predictions(logits: Tensor, labels: Labels) -> list[dict[str, Any]]:
    """Returns each unit's most likely label and its probability."""
    probabilities, choices = logits.float().softmax(-1).max(-1)
    pairs = zip(choices.tolist(), probabilities.tolist(), strict=True)
    return [{"prediction": labels.value(choice), "probability": probability} for choice, probability in pairs]
