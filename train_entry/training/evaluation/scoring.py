"""Scores and predictions. Every example counts once, in batches that do not depend on the process count."""

import contextlib
import copy
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, TypeVar

import numpy as np
import torch
from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.data.plan import evaluation_batches, split_by_tokens
from train_entry.data.streams import Examples
from train_entry.distributed.buffers import ModelBuffers
from train_entry.distributed.devices import map_tensors
from train_entry.errors import InputError, PeerLost, Stopped, first_line
from train_entry.randomness import permutation, uniform
from train_entry.scorers.calling import Completion
from train_entry.scorers.metrics import COMPLETIONS, NO_ROWS, ScorerRows, Scorers
from train_entry.tasks.base import Draw, Statistics, Task
from train_entry.tasks.capabilities import GeneratesText, HasFastPath
from train_entry.tasks.step import Step
from train_entry.training.losses import mean_losses, real_counts

T = TypeVar("T")
Totals = tuple[Statistics, ...]
"""The counts of the loss terms, their sums, and the task's statistics."""

# The global batch may be far more than one device holds, so evaluation takes it only up to these sizes.
_MOST_EXAMPLES = 64
_MOST_TOKENS = 16_384
# A generator gets more prompts than it runs at once, so that it can refill its KV cache.
_GENERATED_EXAMPLES = 256
# A larger batch is no faster on CPU, and only takes more memory.
_CPU_PREDICTED_TOKENS = 2048
# Predictions are batched by length within so many examples.
_WINDOW = 4096
# The bootstrap draws from so many groups of examples, so many times.
GROUPS = 256
RESAMPLES = 1000


class FailedElsewhere(PeerLost):
    """Another rank has failed in an evaluation. It has told the others, so the group is still whole."""


class Evaluator:
    """Runs a model over encoded data, shared out over the ranks. Every rank gets the same result."""

    def __init__(self, task: Task, model: nn.Module, experiment: Experiment, context: Context) -> None:
        train = experiment.train
        self._task = task
        self._model = model
        self.scorers = Scorers(experiment)
        self._context = context
        self._is_compiled = train.compile
        self._buffers = ModelBuffers(model) if train.exact else None
        self._batch_size = experiment.validation.batch_size or (
            train.batch_size and min(train.batch_size, _MOST_EXAMPLES)
        )
        self._max_tokens = None if self._batch_size else train.max_tokens and min(train.max_tokens, _MOST_TOKENS)
        # Smaller batches would give such a task's own loss other examples to compare.
        self._keeps_batches = task.needs_micro_batches or not _is_built_in(task.prepare_step)
        self._has_default_size = experiment.validation.batch_size is None
        # These models pad little or not at all, so the tokens alone decide a batch's time and memory.
        is_encoder = isinstance(task, HasFastPath) and not isinstance(task, GeneratesText)
        self._predicts_by_tokens = is_encoder and self._has_default_size and _is_built_in(type(task))

    def scorer_rows(self, data: Any, examples: Examples) -> ScorerRows:
        """Returns the `rows` that the methods below take with `data`. It reads `examples` only if there are scorers."""
        return ScorerRows.of(self._task.scorer_rows(data, examples)) if self.scorers else NO_ROWS

    def evaluate(self, data: Any) -> dict[str, float]:
        """Returns the losses and the task's metrics, for an experiment without scorers or sources."""
        return self.scores(self.totals(data))

    def totals(self, data: Any, indices: np.ndarray | None = None, rows: ScorerRows = NO_ROWS) -> Totals:
        """Measures all the examples, or those at `indices`."""
        totals: Totals = ({}, {}, {})
        with self._inference_mode():
            for parts in self._map_batches(self._batches(data, indices), lambda each: self._measure(data, each, rows)):
                merge_totals(totals, parts)
        return totals

    def scores(self, totals: Totals) -> dict[str, float]:
        counts, sums, statistics = totals
        losses = mean_losses(self._task.loss_weights(None), sums, counts)
        metrics = self._task.scores(self.scorers.others(statistics), losses)
        scores, own = losses | {name: float(value) for name, value in metrics.items()}, self.scorers.scores(statistics)
        if taken := own.keys() & scores.keys():  # some names come from the data, as a column's correlation does
            raise InputError(f"validation.scorers.{min(taken)}: the task has a metric of that name. Choose another.")
        return scores | own

    def bootstrap(self, data: Any, rows: ScorerRows = NO_ROWS) -> tuple[Totals, Iterator[Totals]]:
        """Returns the totals of all the examples, and of resamples that are the same for every model.

        The examples are dealt into groups at random, and the groups are resampled. A task's statistics add up, so that
        serves every metric, and each example goes through the model once.
        """
        by_group = [self.totals(data, indices, rows) for indices in example_groups(len(data))]
        whole: Totals = ({}, {}, {})
        for totals in by_group:
            merge_totals(whole, totals)
        return whole, zip(*map(resampled, zip(*by_group, strict=True)), strict=True)

    def predict(self, data: Any, first: int | None = None) -> list[dict[str, Any]]:
        """Returns a prediction for each example, or for the `first` few, in the data's order."""
        if first is not None:
            return self._predict(data, np.arange(min(first, len(data))))
        return list(self.predictions(data))

    def predictions(self, data: Any, rows: range | None = None) -> Iterator[dict[str, Any]]:
        """Yields a prediction for each example, or each of `rows`, in order. It holds a window of them at a time."""
        rows = range(len(data)) if rows is None else rows
        for start in rows[::_WINDOW]:
            yield from self._predict(data, np.arange(start, min(start + _WINDOW, rows.stop)))

    def _predict(self, data: Any, rows: np.ndarray) -> list[dict[str, Any]]:
        def compute(indices: np.ndarray) -> list[dict[str, Any]]:
            return self._task.predictions(self._model, self._context.to_device(self._collate(data, indices)))

        batches = self._batches(data, rows, for_predictions=True)
        found: dict[int, dict[str, Any]] = {}
        with self._inference_mode():
            for indices, predictions in zip(batches, self._map_batches(batches, compute), strict=True):
                found.update(zip(indices.tolist(), predictions, strict=True))
        return [found[index] for index in sorted(found)]

    def _map_batches(self, batches: list[np.ndarray], compute: Callable[[np.ndarray], T]) -> Iterator[T]:
        """Shares the batches out. In an exact run none may change the buffers, since each rank gets other batches.

        A rank whose batch fails, or is `Stopped`, must still take part in the gathering, after which all raise.
        """
        buffers = self._buffers
        before = buffers.snapshot() if buffers else []
        errors: list[Exception] = []

        def result_or_failure(indices: np.ndarray) -> T | str | None:
            """Returns None for a stop, and the text of an error for that and for each batch after it."""
            if self._context.should_stop():
                return None
            try:
                if not errors:
                    return compute(indices)
            except Stopped:
                return None
            except PeerLost:
                raise
            except Exception as error:
                errors.append(error)
            finally:
                if buffers:
                    buffers.restore(before)
            return f"rank {self._context.ranks.rank} failed in an evaluation ({first_line(errors[0])})"

        ranks, adaptations = self._context.ranks, self._task.adaptations
        # One process yields each result as it is computed, so that they never pile up.
        results: Iterator[T | str | None] = (result_or_failure(batches[i]) for i in ranks.own_indices(len(batches)))
        if ranks.world_size > 1 or adaptations.sharding:
            with adaptations.weights_in_use():
                own = list(results)
            by_rank = ranks.all_gather_values(own)
            results = (by_rank[i % len(by_rank)][i // len(by_rank)] for i in range(len(batches)))
        for result in results:
            if result is None:
                raise Stopped("stopped on request")
            if isinstance(result, str):
                raise errors.pop() if errors else FailedElsewhere(result)
            yield result

    def _measure(self, data: Any, indices: np.ndarray, rows: ScorerRows) -> Totals:
        """Returns one batch's counts, loss sums and statistics."""
        task, batch = self._task, self._collate(data, indices)
        # As in training, `prepare_step` itself has gradients and no autocast.
        with torch.enable_grad(), torch.autocast(self._context.device.type, enabled=False):
            batch = Step(task, self._model, self._context, {0: batch}).prepare()[0]
        counts = real_counts(task.counts(batch))
        batch = self._context.to_device(batch)
        output = task.forward(self._model, batch)
        sums = {term: float(value) for term, value in task.losses(output, batch).items()}
        statistics = task.statistics(self._model, output, batch)
        if self.scorers:
            statistics = self._with_scorers(dict(statistics), batch, indices, rows)
        return counts, sums, map_tensors(statistics, _to_numpy)

    def _with_scorers(self, statistics: Statistics, batch: Any, indices: np.ndarray, rows: ScorerRows) -> Statistics:
        """Adds the scorers' statistics of what the task has generated, or else of its predictions."""
        completions = statistics.pop(COMPLETIONS, {})
        if not isinstance(self._task, GeneratesText):
            pairs = zip(indices.tolist(), self._task.predictions(self._model, batch), strict=True)
            completions = {index: Completion(each["prediction"]) for index, each in pairs}
        with torch.autocast(self._context.device.type, enabled=False):  # a scorer may run a model of its own
            return statistics | self.scorers.statistics(rows, completions)

    def _collate(self, data: Any, indices: np.ndarray) -> Any:
        self._context.seed("evaluation", int(indices[0]))  # for a task that samples even here
        return self._task.batch(data, Draw(indices))

    def _batches(self, data: Any, indices: np.ndarray | None, for_predictions: bool = False) -> list[np.ndarray]:
        lengths, (size, tokens) = self._task.lengths(data), self._batch_limits(for_predictions)
        if indices is None:
            return evaluation_batches(len(data), lengths, size, tokens)
        within = None if lengths is None else lengths[indices]
        batches = [indices[each] for each in evaluation_batches(len(indices), within, size, tokens)]
        if for_predictions and self._predicts_by_tokens and lengths is not None and self._context.device.type == "cpu":
            return [part for batch in batches for part in split_by_tokens(batch, lengths, _CPU_PREDICTED_TOKENS)]
        return batches

    def _batch_limits(self, for_predictions: bool) -> tuple[int | None, int | None]:
        """Returns the most examples and the most tokens in a batch."""
        task, budget = self._task, self._context.token_budget
        if self._keeps_batches:
            return self._batch_size, self._max_tokens
        if for_predictions and self._predicts_by_tokens:
            return None, budget
        if self._has_default_size and isinstance(task, GeneratesText):
            if for_predictions and _is_built_in(task.predictions):  # whose generator keeps to the budget by itself
                return _GENERATED_EXAMPLES, None
            if task.scores_generations:
                return _GENERATED_EXAMPLES, budget
        return self._batch_size, min(self._max_tokens or budget, budget)

    @contextlib.contextmanager
    def _inference_mode(self) -> Iterator[None]:
        self._model.eval()
        # Evaluation is brief, and would need compiled graphs of its own.
        uncompiled = torch.compiler.set_stance("force_eager") if self._is_compiled else contextlib.nullcontext()
        with torch.no_grad(), self._context.autocast(), uncompiled:
            yield


def _is_built_in(code: Callable[..., Any]) -> bool:
    return code.__module__.startswith("train_entry.")


def _to_numpy(tensor: torch.Tensor) -> Any:
    return tensor.to("cpu", torch.float64).numpy()


def merge_totals(totals: Totals, parts: Totals) -> None:
    """Adds `parts` to `totals`, in place. `parts` stay as they are."""
    for total, part in zip(totals, parts, strict=True):
        for name, value in part.items():
            if name not in total:
                total[name] = copy.copy(value)
            elif isinstance(value, np.ndarray):
                total[name] = total[name] + value
            else:
                total[name] += value


def example_groups(count: int) -> list[np.ndarray]:
    """Returns the indices in each group. A split of up to `GROUPS` examples has one in each."""
    return np.array_split(permutation(count, "bootstrap groups").astype(np.int64), min(count, GROUPS))


def resampled(groups: Sequence[Statistics]) -> Iterator[Statistics]:
    """Yields the total of each resample of the groups' statistics."""
    draws = (uniform(np.arange(RESAMPLES * len(groups)), 0) * len(groups)).astype(np.int64).reshape(RESAMPLES, -1)
    repeats = np.stack([np.bincount(row, minlength=len(groups)) for row in draws])
    names = list(dict.fromkeys(name for group in groups for name in group))
    totals = [_totals([group.get(name) for group in groups], repeats) for name in names]
    for _ in range(RESAMPLES):
        yield {name: next(each) for name, each in zip(names, totals, strict=True)}


def _totals(values: list[Any], repeats: np.ndarray) -> Iterator[Any]:
    """Yields the sum of the values for each row of `repeats`, which says how often each counts."""
    repeats = repeats[:, [value is not None for value in values]]
    values = [value for value in values if value is not None]
    if isinstance(values[0], Counter):
        places = {key: place for place, key in enumerate(dict.fromkeys(itertools.chain.from_iterable(values)))}
        keys, counts = list(places), np.zeros((len(values), len(places)))
        for row, counter in zip(counts, values, strict=True):
            row[[places[key] for key in counter]] = list(counter.values())
        for total in repeats @ counts:
            yield Counter({keys[place]: total[place].item() for place in np.flatnonzero(total).tolist()})
    elif isinstance(values[0], list):
        for row in repeats.tolist():
            yield list(itertools.chain.from_iterable(value * times for value, times in zip(values, row, strict=True)))
    else:
        stacked = np.array(values)
        stacked = stacked.astype(np.float64) if stacked.dtype == object else stacked
        for row in repeats:
            total = np.tensordot(row, stacked, 1)
            yield total if total.ndim else total.item()
