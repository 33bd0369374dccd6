"""A training process's latest numbers, from which the status, the progress bar and Prometheus are fed."""

import time
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from train_entry.runs.status import Best, Status


@dataclass
class WorkerStats:
    """One worker's numbers. Its loop and its writer thread each set their own fields."""

    rank: int = 0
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

    def applied_to(self, status: Status) -> Status:
        """Returns the run's status with this worker's progress in it."""
        if not self.training:
            return status
        best = self.best and Best(**self.best)
        return status.replace(step=self.step, total_steps=self.total_steps, best=best, seconds_left=self.seconds_left)


@dataclass(frozen=True)
class Heartbeat:
    """A process's numbers, and the way in which they reach whoever watches it."""

    stats: WorkerStats
    send: Callable[[WorkerStats], None] = lambda stats: None

    def publish(self) -> None:
        """Sends the numbers, which also says that the process is making progress."""
        self.stats.beat = time.monotonic()
        self.send(self.stats)
