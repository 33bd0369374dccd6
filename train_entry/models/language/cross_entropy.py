"""The log-probabilities of target tokens under a vocabulary head, computed a chunk of logits at a time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.models.language.early_gradients import EarlyGradients
from train_entry.models.language.sizes import chunk_rows


@dataclass(frozen=True)
class Head:
    """The last part of a model, which turns features, (rows, hidden_size), into logits, (rows, vocabulary_size)."""

    logits: Callable[[Tensor], Tensor]
    trained_parameters: list[Tensor]
    vocabulary_size: int


@dataclass(frozen=True)
class Logprobs:
    """The log-probabilities of a batch's tokens."""

    values: Tensor
    """Each token's, in 32 bits. They have a gradient only if no weights were given."""
    total: Tensor
    """Their sum, weighted if weights were given."""
    correct: Tensor | int = 0
    """The number of targets that had the highest logit. It is counted only when gradients are off."""
    router_logits: Tensor | None = None
    """Those of a mixture of experts, (layers, tokens, experts), if they were asked for."""


def logprobs_of_logits(
    logits: Tensor, labels: Tensor, weights: Tensor | None = None, label_smoothing: float = 0.0
) -> Logprobs:
    """Returns the log-probabilities of `labels`, (targets,), from whole logits, (targets, vocabulary_size)."""
    labels = labels.to(logits.device)
    values = -functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=label_smoothing)
    correct = 0 if torch.is_grad_enabled() else (logits.argmax(-1) == labels).sum()
    if weights is None:
        return Logprobs(values, values.sum(), correct)
    return Logprobs(values.detach(), (values * weights.to(values.device)).sum(), correct)


def chunked_logprobs(
    head: Head, features: Tensor, labels: Tensor, weights: Tensor | None = None, label_smoothing: float = 0.0
) -> Logprobs:
    """Returns the log-probabilities of `labels`, (targets,), from the head's inputs, (targets, hidden_size).

    A chunk is differentiated while its logits exist, so they are neither kept nor computed twice. That gives each
    row's gradient by its own features, which the backward pass scales. But the gradient of the head's parameters is
    a sum over the rows, and needs their `weights` now. Without them, the backward pass computes the logits again.
    """
    factors = features.new_ones(len(labels), dtype=torch.float32) if weights is None else weights.to(features.device)
    count = max(1, -(-len(labels) // chunk_rows(head.vocabulary_size, features.device.type)))
    chunks = zip(features.tensor_split(count), labels.tensor_split(count), factors.tensor_split(count), strict=True)

    def of_chunk(features: Tensor, labels: Tensor, factors: Tensor) -> Logprobs:
        return logprobs_of_logits(head.logits(features), labels, None if weights is None else factors, label_smoothing)

    if not torch.is_grad_enabled():
        return concatenated([of_chunk(*chunk) for chunk in chunks])
    if head.trained_parameters and weights is None:
        return concatenated([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])

    early = EarlyGradients(head.trained_parameters)
    parts = [_logprobs_and_gradient(head, *chunk, label_smoothing, early) for chunk in chunks]
    values, gradient = (torch.cat(column) for column in zip(*parts, strict=True))
    if weights is None:
        values = early.attach(values, [features], [gradient])
        return Logprobs(values, values.sum())
    return Logprobs(values, early.attach((values * factors).sum(), [features], [gradient]))


def concatenated(parts: Sequence[Logprobs]) -> Logprobs:
    """Returns the log-probabilities of the tokens of all the parts, in turn."""
    routers = [part.router_logits for part in parts if part.router_logits is not None]
    return Logprobs(
        values=torch.cat([part.values for part in parts]),
        total=torch.stack([part.total for part in parts]).sum(),
        correct=sum(part.correct for part in parts),
        router_logits=torch.cat(routers, 1) if routers else None,
    )


def _logprobs_and_gradient(
    head: Head, features: Tensor, labels: Tensor, weights: Tensor, smoothing: float, early: EarlyGradients
) -> tuple[Tensor, Tensor]:
    """Returns each label's log-probability, and the gradient of their weighted sum by the features.

    The gradients of the head's parameters are added to `early`. Only one tensor has the logits' size in 32 bits.
    """
    features = features.detach().requires_grad_().view_as(features)  # the hooks of torch's profilers fail on a leaf
    logits = head.logits(features)
    labels, weights = labels.to(logits.device), weights.to(logits.device)
    at_labels = (torch.arange(len(labels), device=labels.device), labels)

    shifted = logits.detach().float()
    shifted -= shifted.amax(1, keepdim=True)
    expected = (1 - smoothing) * shifted[at_labels] + smoothing * shifted.mean(1) if smoothing else shifted[at_labels]
    exponentials = shifted.exp_()
    sums = exponentials.sum(1)
    values = expected - sums.log()

    # The gradient by the logits is the smoothed one-hot label minus the probabilities.
    grad_logits = exponentials.mul_((-weights / sums)[:, None])
    if smoothing:
        grad_logits += weights[:, None] * (smoothing / logits.shape[1])
    grad_logits[at_labels] += weights * (1 - smoothing)
    (gradient,) = early.add(logits, grad_logits.to(logits.dtype), [features])
    return values.to(features.device), gradient
