"""A training process's latest numbers, from which the status, the progress bar and Prometheus are fed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from train_entry.runs.goodput import GoodputMeter, Work
from train_entry.runs.groups import NO_POSITION
from train_entry.runs.status import Best, Status


@dataclass
class WorkerStats:
    """One worker's numbers. Its loop and its writer thread each set their own fields."""

    rank: int = 0
    local_rank: int = 0
    pid: int = 0
    beat: float = 0.0
    """When the process last made progress, by the machine's monotonic clock."""
    training: bool = False
    """Whether it has begun to train. Until then it holds nothing that a stop would lose."""
    storing: bool = False
    """Whether the loop is waiting for a checkpoint or a model to be stored."""
    step: int = 0
    total_steps: int = 0
    epoch: float = 0.0
    losses: dict[str, float] = field(default_factory=dict)
    lr: float | None = None
    gradient_norm: float | None = None
    examples: int = 0
    tokens: int = 0
    step_time: float = 0.0
    """When the last step ended, in seconds since the Unix epoch."""
    step_seconds: float | None = None
    compute_seconds: float | None = None
    """This rank's own part of the step, without its wait for the others."""
    data_wait_seconds: float | None = None
    seconds_left: float | None = None
    validation: dict[str, float | None] = field(default_factory=dict)
    best: dict[str, Any] | None = None
    checkpoint_step: int | None = None
    checkpoint_time: float = 0.0
    checkpoint_seconds: float | None = None
    checkpoint_stall_seconds: float | None = None
    checkpoint_failures: int = 0
    device_memory: int | None = None
    steps_made: int = 0
    """The steps that this process has made itself."""
    work_seconds: float = 0.0
    """The time that it has spent in steps and validations."""
    work_until: float = 0.0
    group: int = 0
    """The group in which it last began to train."""
    first_step: int = 0
    """The step at which it began to train in that group."""
    last_group_entered: int = 0
    """The last group that this worker has entered."""
    last_group_left: int | None = None
    """The last group that it has left. It is 0 once it has loaded, and None until then."""
    last_group_broken: int = 0
    """The last group in which one of its collectives failed."""
    position: int = NO_POSITION
    saved_position: int = NO_POSITION
    """The position of the last checkpoint that it has stored or loaded."""
    store_port: int = 0
    """The loopback port of its torchrun's TCPStore."""

    def add_work(self, seconds: float, steps: int = 0) -> None:
        self.work_seconds, self.work_until = self.work_seconds + seconds, time.time()
        self.steps_made += steps

    def work(self) -> Work:
        return Work(self.work_seconds, self.work_until, self.group, self.first_step)


class StatusUpdater:
    """Updates an attempt's status from the numbers of rank 0."""

    def __init__(self, asked_nodes: int, stats: Callable[[], list[WorkerStats]]) -> None:
        self.nodes = asked_nodes
        """The nodes of the group that trains."""
        self.is_waiting = False
        """Whether fewer nodes are there than the minimum."""
        self._stats = stats
        self._meter = GoodputMeter(asked_nodes, next((worker.work_seconds for worker in stats()), 0.0))

    def __call__(self, status: Status) -> Status:
        worker = next((worker for worker in self._stats()[:1] if worker.training and worker.rank == 0), None)
        status = self._meter.update(
            status, worker.work() if worker else None, self.nodes if worker else 0, self.is_waiting
        )
        if worker is None:
            return status
        best, left = worker.best and Best(**worker.best), None if self.is_waiting else worker.seconds_left
        return status.replace(step=worker.step, total_steps=worker.total_steps, best=best, seconds_left=left)


@dataclass(frozen=True)
class Heartbeat:
    """A process's numbers, with the function that sends them to its supervisor."""

    stats: WorkerStats
    send: Callable[[WorkerStats], None] = lambda stats: None

    def publish(self) -> None:
        """Sends the numbers, which also says that the process is making progress."""
        self.stats.beat = time.monotonic()
        self.send(self.stats)
