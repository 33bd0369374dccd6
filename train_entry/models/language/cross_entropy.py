"""The log-probabilities of target tokens: from logits, or from a head that computes a chunk of logits at a time."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.models.grouping import with_fillers
from train_entry.models.kernels.onednn import with_filler_rows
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
    """Each token's, in 32 bits. They can be differentiated only if no weights were given."""
    total: Tensor
    """Their sum, weighted if weights were given."""
    correct: Tensor | int = 0
    """The number of targets that had the highest logit. It is counted only when gradients are off."""
    router_logits: Tensor | None = None
    """Those of a mixture of experts, (layers, tokens, experts), if they were asked for."""


def logprobs_of_logits(
    logits: Tensor,
    labels: Tensor,
    weights: Tensor | None = None,
    label_smoothing: float = 0.0,
    *,
    in_place: bool = True,
) -> Logprobs:
    """Returns the log-probabilities of `labels`, (targets,), from the logits, (targets, vocabulary_size).

    Further rows of logits are fillers. With `in_place` it overwrites the logits, and otherwise it calls torch's cross
    entropy.
    """
    count, labels = len(labels), labels.to(logits.device)
    correct = 0 if torch.is_grad_enabled() else (logits[:count].argmax(-1) == labels).sum()
    of_rows = _LabelLogprobs.apply if in_place else _torch_logprobs
    values = of_rows(logits, with_fillers(labels, len(logits) - count), label_smoothing)[:count]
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
    rows = chunk_rows(head.vocabulary_size, features.device.type)
    if features.is_cpu and not head.trained_parameters:  # smaller chunks fit the heap's holes, and add to no gradient
        rows //= 2
    count = max(1, -(-len(labels) // rows))
    chunks, chunk_labels = features.tensor_split(count), labels.tensor_split(count)
    chunk_weights = [None] * count if weights is None else weights.tensor_split(count)

    def of_chunk(chunk: Tensor, number: int) -> Logprobs:
        logits = head.logits(with_filler_rows(chunk, head.vocabulary_size))
        return logprobs_of_logits(logits, chunk_labels[number], chunk_weights[number], label_smoothing)

    if not torch.is_grad_enabled():
        return concatenated([of_chunk(chunk, number) for number, chunk in enumerate(chunks)])
    if head.trained_parameters and weights is None:
        parts = [checkpoint(of_chunk, chunk, number, use_reentrant=False) for number, chunk in enumerate(chunks)]
        return concatenated(parts)

    early, parts = EarlyGradients(head.trained_parameters), []
    gradients: list[Tensor] = []
    for number, chunk in enumerate(chunks):
        chunk = chunk.detach().requires_grad_().view_as(chunk)  # the hooks of torch's profilers fail on a leaf
        part = of_chunk(chunk, number)
        gradients.extend(early.add(part.total, [chunk]))
        parts.append(Logprobs(part.values.detach(), part.total.detach()))
    whole = concatenated(parts)
    if weights is None:
        values = early.attach(whole.values, [features], [torch.cat(gradients)])
        return Logprobs(values, values.sum())
    return Logprobs(whole.values, early.attach(whole.total, [features], [torch.cat(gradients)]))


def concatenated(parts: Sequence[Logprobs]) -> Logprobs:
    """Returns the log-probabilities of the tokens of all the parts, in turn."""
    return Logprobs(
        values=torch.cat([part.values for part in parts]),
        total=torch.stack([part.total for part in parts]).sum(),
        correct=sum(part.correct for part in parts),
    )


def _torch_logprobs(logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
    """Returns minus torch's cross entropy of each row. Its copies in 32 bits exist for one chunk at a time."""

    def of_chunk(logits: Tensor, labels: Tensor) -> Tensor:
        return -functional.cross_entropy(logits.float(), labels, reduction="none", label_smoothing=smoothing)

    rows = chunk_rows(logits.shape[1], logits.device.type)
    chunks = zip(logits.split(rows), labels.split(rows), strict=True)
    return torch.cat([checkpoint(of_chunk, *chunk, use_reentrant=False) for chunk in chunks])


class _LabelLogprobs(torch.autograd.Function):
    """Minus each row's cross entropy. It works in the logits' memory, where torch's makes three more of that size."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, labels: Tensor, smoothing: float) -> Tensor:
        shifted = logits.detach().float()
        shifted -= shifted.amax(1, keepdim=True)
        expected = shifted.gather(1, labels[:, None])[:, 0]
        if smoothing:
            expected = (1 - smoothing) * expected + smoothing * shifted.mean(1)
        # On CPU, exp2 takes a quarter of the time of exp, which goes through MKL.
        exponentials = shifted.mul_(math.log2(math.e)).exp2_() if shifted.is_cpu else shifted.exp_()
        sums = exponentials.sum(1)
        ctx.save_for_backward(exponentials, sums, labels)
        ctx.smoothing = smoothing
        return expected - sums.log()

    @staticmethod
    def backward(ctx: Any, *grad_outputs: Tensor) -> tuple[Tensor, None, None]:
        """The gradient by the logits is the smoothed one-hot label minus the probabilities."""
        (grad,), (exponentials, sums, labels) = grad_outputs, ctx.saved_tensors
        grad_logits = exponentials.div_((-sums / grad)[:, None])
        if ctx.smoothing:
            grad_logits += grad[:, None] * (ctx.smoothing / grad_logits.shape[1])
        grad_logits[torch.arange(len(labels), device=labels.device), labels] += grad * (1 - ctx.smoothing)
        return grad_logits, None, None
