"""The loss and the accuracy of a language model on its target tokens."""

from dataclasses import dataclass

from torch import Tensor
from torch.nn import functional


@dataclass(frozen=True)
class TargetScores:
    """Sums over a batch's target tokens."""

    loss: Tensor
    """The cross entropy."""
    correct: Tensor
    """The number of targets that had the highest logit. It is counted only outside training."""


def scores_of_logits(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> TargetScores:
    """Returns the scores of logits, (targets, vocabulary), for the labels, (targets,)."""
    loss = functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=label_smoothing)
    return TargetScores(loss, (logits.argmax(-1) == labels).sum())
