"""Reports what the loop did to the run's history, the trackers, the console and the supervisor."""

import json
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch

from train_entry.console import log, steps_log
from train_entry.errors import listed
from train_entry.runs.history import MetricRow
from train_entry.supervision.reporting.stats import Heartbeat
from train_entry.tracking.choice import Trackers
from train_entry.training.coordinator import BatchTotals
from train_entry.training.progress import LoopState
from train_entry.training.train_module import StepResult


@dataclass
class MetricsLogger:
    """Sends each step's and each validation's numbers to all who follow the run."""

    state: LoopState
    total_steps: int
    steps_per_epoch: int
    print_every: int
    device: torch.device
    processes: int
    heartbeat: Heartbeat
    save_row: Callable[[MetricRow], None]
    trackers: Trackers
    _first_step: int = field(init=False)
    _started: float = field(init=False)

    def log_start(self, group: int) -> None:
        """Tells the supervisor that this process now trains, and so has work that a stop must save."""
        progress, stats = self.state.progress, self.heartbeat.stats
        self._first_step, self._started = progress.step, time.monotonic()
        stats.training, stats.total_steps = True, self.total_steps
        stats.validation = progress.last_metrics
        stats.group, stats.first_step = group, progress.step
        if stats.checkpoint_step is None or stats.rank:  # a rank 0 that goes on knows better
            stats.checkpoint_step, stats.checkpoint_time = progress.step, time.time()
        self._publish()

    def log_step(self, result: StepResult, totals: BatchTotals, seconds: float, data_wait_seconds: float) -> None:
        step, stats = self.state.progress.step, self.heartbeat.stats
        sizes = {"examples": totals.examples, "tokens": totals.tokens}
        numbers = {**result.losses, "lr": result.lr, "gradient_norm": result.gradient_norm, **sizes}
        self._log_row({"step": step, "split": "train", **numbers, "processes": self.processes, "seconds": seconds})
        stats.add_work(seconds, steps=1)

        stats.losses, stats.lr, stats.gradient_norm = result.losses, result.lr, result.gradient_norm
        stats.step_seconds, stats.data_wait_seconds = seconds, data_wait_seconds
        stats.compute_seconds = result.compute_seconds
        stats.seconds_left = (time.monotonic() - self._started) / (step - self._first_step) * (self.total_steps - step)
        if self.device.type == "cuda":
            stats.device_memory = torch.cuda.max_memory_allocated()
        self._publish()
        if step % self.print_every == 0:
            unit = "tokens" if totals.tokens else "examples"
            position = f"step {step}/{self.total_steps}  epoch {stats.epoch:.2f}"
            speed = f"{sizes[unit] / seconds:,.0f} {unit}/s"
            steps_log.info("%s  %s  lr %.3g  %s", position, _in_one_line(result.losses), result.lr, speed)

    def log_validation(
        self, metrics: Mapping[str, float], is_best: bool, examples: Sequence[Mapping[str, Any]], seconds: float
    ) -> None:
        step = self.state.progress.step
        self._log_row({"step": step, "split": "val", **metrics})
        self.heartbeat.stats.add_work(seconds)
        self.heartbeat.stats.validation = dict(metrics)
        self._publish()
        log.info("validation at step %d: %s%s", step, _in_one_line(metrics), "  (best)" if is_best else "")
        for example in examples:
            fields = (
                f"{name}: {json.dumps(value, ensure_ascii=False, default=str)}" for name, value in example.items()
            )
            log.info("  %s", listed(fields))

    def log_end(self) -> None:
        reason = self.state.selection.ended_early
        log.info("Finished at step %d%s.", self.state.progress.step, f": {reason}" if reason else "")

    def flush(self) -> None:
        """Hands the trackers the rows that are waiting."""
        self.trackers.send()

    def close(self) -> None:
        self.trackers.close()

    def _log_row(self, row: MetricRow) -> None:
        self.save_row(row)
        self.trackers.add_row(row)

    def _publish(self) -> None:
        progress, stats = self.state.progress, self.heartbeat.stats
        stats.step, stats.epoch = progress.step, progress.step / self.steps_per_epoch
        stats.examples, stats.tokens, stats.best = progress.examples, progress.tokens, self.state.selection.best
        stats.step_time = time.time()
        self.heartbeat.publish()


def _in_one_line(values: Mapping[str, float]) -> str:
    # Scores for each entity type, named as f1/person, are too many for a line.
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if "/" not in name)
