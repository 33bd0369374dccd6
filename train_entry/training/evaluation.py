"""Scores and predictions. Every example counts once, in batches that do not depend on the process count."""

import contextlib
from collections.abc import Collection, Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import nn

from train_entry.errors import InputError
from train_entry.tasks.base import Draw, Examples, Statistics, Task
from train_entry.training.devices import map_tensors, seed_torch
from train_entry.training.plan import evaluation_batches


def mean_losses(
    weights: Mapping[str, float], sums: Mapping[str, float], counts: Mapping[str, float]
) -> dict[str, float]:
    """The weighted loss and, where there are several terms, each as <term>_loss. A zero count contributes zero."""
    means = {term: sums[term] / counts[term] if counts.get(term) else 0.0 for term in weights}
    terms = {f"{term}_loss": mean for term, mean in means.items() if term != "loss"}
    return {"loss": sum(weights[term] * mean for term, mean in means.items())} | terms


def check_terms(terms: Collection[str], **given: Collection[str]) -> None:
    """Terms that go by other names would count as zero, and the run would succeed having learned nothing."""
    for method, names in given.items():
        if not any(term in names for term in terms):
            raise InputError(
                f"The task's {method}() gives the terms {list(names)}, and its loss_weights() {list(terms)}. "
                "Use the same names in counts(), losses() and loss_weights()."
            )


def evaluate(task: Task, model: nn.Module, data: Examples) -> dict[str, float]:
    weights = task.loss_weights(None)

    def measure(indices: np.ndarray) -> tuple[Statistics, ...]:
        batch = _batch(task, data, indices)
        counts = {term: int(count) for term, count in task.counts(batch).items()}
        batch = task.context.on_device(batch)
        output = task.forward(model, batch)
        sums = {term: float(value) for term, value in task.losses(output, batch).items()}
        return counts, sums, map_tensors(task.statistics(model, output, batch), _on_host)

    totals: tuple[Statistics, ...] = ({}, {}, {})
    with _inference(task, model):
        for parts in task.context.shared_out(_batches(task, data), measure):
            for total, part in zip(totals, parts, strict=True):
                _merge(total, part)
    counts, sums, statistics = totals
    losses = mean_losses(weights, sums, counts)
    return losses | {name: float(value) for name, value in task.scores(statistics, losses).items()}


def predict(task: Task, model: nn.Module, data: Examples, first: int | None = None) -> list[dict[str, Any]]:
    """In the data's order; of the `first` examples only, if given."""
    batches = _batches(task, data) if first is None else [np.arange(min(first, len(data)))]

    def compute(indices: np.ndarray) -> list[dict[str, Any]]:
        return task.predictions(model, task.context.on_device(_batch(task, data, indices)))

    found: dict[int, dict[str, Any]] = {}
    with _inference(task, model):
        for indices, predictions in zip(batches, task.context.shared_out(batches, compute), strict=True):
            found.update(zip(indices.tolist(), predictions, strict=True))
    return [found[index] for index in range(len(found))]


def _batch(task: Task, data: Examples, indices: np.ndarray) -> Any:
    seed_torch(task.context.device, "evaluation", int(indices[0]))  # for a task that samples even here
    return task.batch(data, Draw(indices))


def _batches(task: Task, data: Examples) -> list[np.ndarray]:
    train = task.experiment.train
    size = task.experiment.validation.batch_size
    # The global batch may be far more than one device holds, so it is only a ceiling here.
    size = size or (train.batch_size and min(train.batch_size, 64))
    return evaluation_batches(len(data), task.lengths(data), size, train.max_tokens and min(train.max_tokens, 16_384))


@contextlib.contextmanager
def _inference(task: Task, model: nn.Module) -> Iterator[None]:
    model.eval()
    # Evaluation is brief, and would need graphs of its own.
    uncompiled = torch.compiler.set_stance("force_eager") if task.experiment.train.compile else contextlib.nullcontext()
    with torch.no_grad(), task.context.autocast(), uncompiled:
        yield


def _on_host(tensor: torch.Tensor) -> Any:
    return tensor.to("cpu", torch.float64).numpy()


def _merge(total: Statistics, part: Statistics) -> None:
    for name, value in part.items():
        if name not in total:
            total[name] = value
        elif isinstance(value, np.ndarray):
            total[name] = total[name] + value
        else:
            total[name] += value
