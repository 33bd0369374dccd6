"""Loss, scores and predictions for tasks that choose one of several labels. A negative label is unknown."""

from collections import Counter
from typing import Any

from torch import Tensor
from torch.nn import functional

from train_entry.data.labels import Labels
from train_entry.tasks.base import Statistics


def known(labels: Tensor) -> int:
    return int((labels >= 0).sum())


def cross_entropy_sum(logits: Tensor, labels: Tensor) -> Tensor:
    return functional.cross_entropy(logits.float(), labels.clamp(min=-1), ignore_index=-1, reduction="sum")


def class_statistics(logits: Tensor, labels: Tensor) -> Statistics:
    gold, chosen = labels.tolist(), logits.argmax(-1).tolist()
    right = Counter(label for label, choice in zip(gold, chosen, strict=True) if label == choice)
    return {"gold": Counter(gold), "chosen": Counter(chosen), "right": right}


def class_scores(statistics: Statistics) -> dict[str, float]:
    """Macro F1 is over the labels that occur in the data or in the predictions."""
    gold, chosen, right = statistics["gold"], statistics["chosen"], statistics["right"]
    f1 = [2 * right[label] / (gold[label] + chosen[label]) for label in sorted(gold | chosen)]
    return {"accuracy": right.total() / gold.total(), "f1": sum(f1) / len(f1)}


def class_predictions(logits: Tensor, labels: Labels) -> list[dict[str, Any]]:
    probabilities, choices = logits.float().softmax(-1).max(-1)
    pairs = zip(choices.tolist(), probabilities.tolist(), strict=True)
    return [{"prediction": labels.value(choice), "probability": probability} for choice, probability in pairs]
