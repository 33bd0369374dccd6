"""This process's slices of each step, prepared ahead of the loop when `data.workers` allows."""

from collections import Counter
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Any

from train_entry.tasks.base import Draw, Task
from train_entry.training.devices import map_tensors
from train_entry.training.plan import BatchPlan
from train_entry.training.threads import background_pool


@dataclass(frozen=True)
class Share:
    slices: list[tuple[int, Any]]
    """The batches of the slices that are not empty, each with its number."""
    counts: Counter[str]
    examples: int
    tokens: int


class Loader:
    def __init__(self, task: Task, data: Any, plan: BatchPlan, micro_batches: int) -> None:
        self.task = task
        self.data = data
        self.plan = plan
        self.micro_batches = micro_batches
        self._workers = task.experiment.data.workers
        self._pool = background_pool(self._workers, "podtrain-loader") if self._workers else None
        self._ahead: dict[int, Future[Share]] = {}

    def share(self, step: int) -> Share:
        if self._pool is None:
            return self._prepare(step)
        for coming in range(step, step + self._workers + 1):
            if coming not in self._ahead:
                self._ahead[coming] = self._pool.submit(self._prepare, coming)
        return self._ahead.pop(step).result()

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _prepare(self, step: int) -> Share:
        numbers = self.task.context.ranks.share_of(self.micro_batches)
        slices, examples, tokens = [], 0, 0
        counts: Counter[str] = Counter()
        for number, indices in zip(numbers, self.plan.slices(step, self.micro_batches, numbers), strict=True):
            if len(indices):
                batch = self.task.batch(self.data, Draw(indices, self.plan.epoch_of(step)))
                counts.update({term: int(count) for term, count in self.task.counts(batch).items()})
                if self.task.context.device.type == "cuda":
                    batch = map_tensors(batch, lambda tensor: tensor.pin_memory())
                slices.append((number, batch))
                examples += len(indices)
                tokens += 0 if self.plan.lengths is None else int(self.plan.lengths[indices].sum())
        return Share(slices, counts, examples, tokens)
