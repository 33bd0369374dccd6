"""The loss and the accuracy of a language model on its target tokens, computed a chunk of logits at a time."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.models.language.early_gradients import EarlyGradients
from train_entry.models.language.sizes import chunk_rows


@dataclass(frozen=True)
class TargetScores:
    """Sums over a batch's target tokens."""

    loss: Tensor
    """The cross entropy."""
    correct: Tensor
    """The number of targets that had the highest logit. It is counted only outside training."""
    routing: Tensor | None = None
    """What `Balancing.routing` gives for all the batch's tokens, for a mixture of experts in training."""


def total_scores(parts: Iterable[TargetScores]) -> TargetScores:
    losses, correct, routings = zip(*((part.loss, part.correct, part.routing) for part in parts), strict=True)
    routing = None if routings[0] is None else torch.stack(routings).sum(0)
    return TargetScores(torch.stack(losses).sum(), torch.stack(correct).sum(), routing)


def scores_of_logits(logits: Tensor, labels: Tensor, label_smoothing: float = 0.0) -> TargetScores:
    """Returns the scores of logits, (targets, vocabulary), for the labels, (targets,)."""
    labels = labels.to(logits.device)
    loss = functional.cross_entropy(logits.float(), labels, reduction="sum", label_smoothing=label_smoothing)
    return TargetScores(loss, (logits.argmax(-1) == labels).sum())


def chunked_scores(
    head: Callable[[Tensor], Tensor],
    weights: list[Tensor],
    vocabulary_size: int,
    features: Tensor,
    labels: Tensor,
    label_smoothing: float = 0.0,
) -> TargetScores:
    """Returns the scores of `head(features)`. `weights` are those of the head that train.

    `features` is (targets, hidden_size). In training each chunk's gradients are computed with its loss, so the logits
    are neither kept nor computed twice.
    """
    count = max(1, -(-len(labels) // chunk_rows(vocabulary_size, features.device.type)))
    chunks = zip(features.detach().tensor_split(count), labels.tensor_split(count), strict=True)
    if not torch.is_grad_enabled():
        return total_scores(scores_of_logits(head(chunk), wanted, label_smoothing) for chunk, wanted in chunks)

    early, losses = EarlyGradients(weights), []
    feature_gradients: list[Tensor] = []
    for chunk, wanted in chunks:
        chunk = chunk.requires_grad_().view_as(chunk)  # the hooks of torch's profilers fail on a leaf here
        logits = head(chunk)
        loss, grad_logits = _cross_entropy_in_place(logits.detach().float(), wanted, label_smoothing)
        feature_gradients += early.add(logits, grad_logits.to(logits.dtype), [chunk])
        losses.append(loss)
        del logits, grad_logits  # before the next chunk's are made
    loss = early.attach(torch.stack(losses).sum(), [features], [torch.cat(feature_gradients)])
    return TargetScores(loss, labels.new_zeros(()))


def _cross_entropy_in_place(logits: Tensor, labels: Tensor, smoothing: float) -> tuple[Tensor, Tensor]:
    """Returns the summed loss, and overwrites the logits, (rows, vocabulary), with its gradient."""
    at_labels = (torch.arange(len(labels), device=labels.device), labels)
    logits -= logits.amax(1, keepdim=True)
    expected = (1 - smoothing) * logits[at_labels] + smoothing * logits.mean(1) if smoothing else logits[at_labels]
    sums = logits.exp_().sum(1, keepdim=True)
    logits /= sums
    if smoothing:
        logits -= smoothing / logits.shape[1]
    logits[at_labels] -= 1 - smoothing
    return (sums[:, 0].log() - expected).sum(), logits
