"""This rank's micro-batches of each step, prepared ahead of the loop when `data.workers` allows."""

import time
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import Any

from train_entry.data.plan import BatchPlan
from train_entry.distributed.devices import map_tensors
from train_entry.distributed.threads import background_pool
from train_entry.tasks.base import Draw, Task


@dataclass(frozen=True)
class RankBatch:
    """One rank's part of a step's batch."""

    micro_batches: dict[int, Any]
    """The micro-batches that are not empty, by their numbers within the whole batch."""
    examples: int
    tokens: int
    counts: dict[str, float] = field(default_factory=dict)
    """What each loss term is divided by, summed over these micro-batches. `TrainModule.prepare` fills it in."""


class Loader:
    """Collates the examples that the plan gives to this rank."""

    def __init__(self, task: Task, data: Any, plan: BatchPlan, micro_batches: int, own: Sequence[int]) -> None:
        """`own` has the numbers of this rank's micro-batches."""
        workers = task.experiment.data.workers
        self.wait_seconds = 0.0
        """How long the last call of `load` took."""
        self._task = task
        self._data = data
        self._plan = plan
        self._micro_batches = micro_batches
        self._own = own
        self._workers = workers
        self._pin_memory = task.context.device.type == "cuda"
        # Background threads share the generators with the forward pass, so they must not seed them.
        self._seeds_batches = task.experiment.train.exact and not workers
        self._pool = background_pool(workers, "podtrain-loader") if workers else None
        self._ahead: dict[int, Future[RankBatch]] = {}

    def load(self, step: int) -> RankBatch:
        """Returns this rank's part of the batch that follows `step` finished steps."""
        started = time.perf_counter()
        if self._pool:
            for coming in range(step, step + self._workers + 1):
                if coming not in self._ahead:
                    self._ahead[coming] = self._pool.submit(self._collate, coming)
        batch = self._ahead.pop(step).result() if self._pool else self._collate(step)
        self.wait_seconds = time.perf_counter() - started
        return batch

    def close(self) -> None:
        if self._pool:
            self._pool.shutdown(cancel_futures=True)

    def _collate(self, step: int) -> RankBatch:
        plan = self._plan
        batches, examples, tokens = {}, 0, 0
        for number, indices in zip(self._own, plan.micro_batches(step, self._micro_batches, self._own), strict=True):
            if len(indices):
                if self._seeds_batches:
                    self._task.context.seed(plan.seed, "batch", step, number)
                batch = self._task.batch(self._data, Draw(indices, plan.epoch_of(step), step))
                batches[number] = map_tensors(batch, lambda tensor: tensor.pin_memory()) if self._pin_memory else batch
                examples += len(indices)
                tokens += 0 if plan.lengths is None else int(plan.lengths[indices].sum())
        return RankBatch(batches, examples, tokens)
