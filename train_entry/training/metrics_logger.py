"""Reports what the loop did to the run's history, the trackers, the console and the supervisor."""

import itertools
import json
import math
import time
from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from train_entry.console import log, steps_log
from train_entry.errors import listed
from train_entry.runs.history import MetricRow
from train_entry.supervision.reporting.stats import Heartbeat
from train_entry.training.coordinator import BatchTotals
from train_entry.training.progress import LoopState
from train_entry.training.starting.replica import Replica
from train_entry.training.train_module import StepResult


class MetricsLogger:
    """Sends each step's and each validation's numbers to all who follow the run."""

    def __init__(self, replica: Replica, state: LoopState, heartbeat: Heartbeat) -> None:
        self._steps_per_epoch = replica.plan.steps_per_epoch
        self._total_steps = replica.total_steps
        self._print_every = replica.loaded.experiment.logging.every_steps
        experiment = replica.loaded.experiment
        printed = itertools.product(("loss", experiment.metric_and_source[0]), experiment.data.named_sources)
        self._printed_by_source = {f"{metric}/{source}" for metric, source in printed}
        self._device = replica.loaded.context.device
        self._processes = replica.loaded.context.ranks.world_size
        self._output = replica.output
        self._trackers = replica.trackers
        self._state = state
        self._heartbeat = heartbeat
        self._first_step, self._started = state.progress.step, time.monotonic()

    @property
    def epoch(self) -> float:
        """The epochs that are done, with the fraction of the current one."""
        return self._state.progress.step / self._steps_per_epoch

    def log_start(self, group: int) -> None:
        """Tells the supervisor that this process now trains, and so has work that a stop must save."""
        progress, stats = self._state.progress, self._heartbeat.stats
        stats.training, stats.total_steps = True, self._total_steps
        stats.validation = progress.last_metrics
        stats.group, stats.first_step = group, progress.step
        if stats.checkpoint_step is None or stats.rank:  # a rank 0 that goes on knows better
            stats.checkpoint_step, stats.checkpoint_time = progress.step, time.time()
        self._publish()

    def log_step(self, result: StepResult, totals: BatchTotals, seconds: float, data_wait_seconds: float) -> None:
        step, stats = self._state.progress.step, self._heartbeat.stats
        sizes = {"examples": totals.examples, "tokens": totals.tokens}
        numbers = {**result.losses, "lr": result.lr, "gradient_norm": result.gradient_norm, **sizes}
        self._log_row({"step": step, "split": "train", **numbers, "processes": self._processes, "seconds": seconds})
        stats.add_work(seconds, steps=1)

        stats.losses, stats.lr, stats.gradient_norm = result.losses, result.lr, result.gradient_norm
        stats.step_seconds, stats.data_wait_seconds = seconds, data_wait_seconds
        stats.compute_seconds = result.compute_seconds
        stats.seconds_left = (time.monotonic() - self._started) / (step - self._first_step) * (self._total_steps - step)
        if self._device.type == "cuda":
            stats.device_memory = torch.cuda.max_memory_allocated()
        self._publish()
        if step % self._print_every == 0:
            unit = "tokens" if totals.tokens else "examples"
            position = f"step {step}/{self._total_steps}  epoch {stats.epoch:.2f}"
            speed = f"{sizes[unit] / seconds:,.0f} {unit}/s"
            steps_log.info("%s  %s  lr %.3g  %s", position, _in_one_line(result.losses), result.lr, speed)

    def log_validation(
        self, metrics: Mapping[str, float], is_best: bool, examples: Sequence[Mapping[str, Any]], seconds: float
    ) -> None:
        step = self._state.progress.step
        self._log_row({"step": step, "split": "val", **metrics})
        self._heartbeat.stats.add_work(seconds)
        self._heartbeat.stats.validation = dict(metrics)
        self._publish()
        line = _in_one_line(metrics, self._printed_by_source)
        log.info("validation at step %d: %s%s", step, line, "  (best)" if is_best else "")
        for example in examples:
            fields = (
                f"{name}: {json.dumps(value, ensure_ascii=False, default=str)}" for name, value in example.items()
            )
            log.info("  %s", listed(fields))

    def log_divergence(self) -> None:
        """Gives Prometheus a loss of NaN, on which it alerts."""
        self._heartbeat.stats.losses = {"loss": math.nan}
        self._heartbeat.publish()

    def log_end(self) -> None:
        reason = self._state.selection.ended_early
        log.info("Finished at step %d%s.", self._state.progress.step, f": {reason}" if reason else "")

    def _log_row(self, row: MetricRow) -> None:
        self._output.save_metrics(row)
        self._trackers.add_row(row)

    def _publish(self) -> None:
        progress, stats = self._state.progress, self._heartbeat.stats
        stats.step, stats.epoch = progress.step, self.epoch
        stats.examples, stats.tokens, stats.best = progress.examples, progress.tokens, self._state.selection.best
        stats.step_time = time.time()
        self._heartbeat.publish()


def _in_one_line(values: Mapping[str, float], also: Collection[str] = ()) -> str:
    # Scores for each entity type or source, named as f1/person, are too many for a line.
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if "/" not in name or name in also)
