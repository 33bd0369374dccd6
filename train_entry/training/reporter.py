"""Tells the history, the console and the supervisor what the loop did."""

import json
import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from train_entry.console import log, steps_log
from train_entry.errors import listed
from train_entry.runs.history import Row
from train_entry.tasks.base import Examples, Task
from train_entry.tracking.choice import start_trackers
from train_entry.training.progress import Progress
from train_entry.training.recorder import Recorder
from train_entry.training.session import Session
from train_entry.training.update import Update


class Reporter:
    def __init__(
        self, task: Task, session: Session, recorder: Recorder, progress: Progress, steps_per_epoch: int, val: Examples
    ) -> None:
        self._task = task
        self._session = session
        self._recorder = recorder
        self._progress = progress
        self._steps_per_epoch = steps_per_epoch
        self._val = val
        self._trackers = (
            start_trackers(task.experiment, session.attempt_id, progress.step) if session.ranks.is_main else []
        )
        self._first_step, self._started = progress.step, time.monotonic()

    def start(self, total_steps: int) -> None:
        vitals = self._session.vitals
        vitals.training, vitals.total_steps = True, total_steps
        vitals.validation = self._progress.last_metrics
        vitals.checkpoint_step, vitals.checkpoint_time = self._progress.step, time.time()
        self._publish()

    def step(self, update: Update, lr: float, examples: int, tokens: int, seconds: float, waited: float) -> None:
        step, vitals = self._progress.step, self._session.vitals
        numbers = {"lr": lr, "gradient_norm": update.gradient_norm, "examples": examples, "tokens": tokens}
        self._row({"step": step, "split": "train", **update.losses, **numbers, "seconds": seconds})

        vitals.losses, vitals.lr, vitals.gradient_norm = update.losses, lr, update.gradient_norm
        vitals.step_seconds, vitals.data_wait_seconds = seconds, waited
        vitals.compute_seconds = update.compute_seconds
        vitals.seconds_left = (
            (time.monotonic() - self._started) / (step - self._first_step) * (vitals.total_steps - step)
        )
        if self._task.context.device.type == "cuda":
            vitals.device_memory = torch.cuda.max_memory_allocated()
        self._publish()
        if step % self._task.experiment.logging.every_steps == 0:
            rate = f"{tokens / seconds:,.0f} tokens/s" if tokens else f"{examples / seconds:,.0f} examples/s"
            position = f"step {step}/{vitals.total_steps}  epoch {vitals.epoch:.2f}"
            steps_log.info("%s  %s  lr %.3g  %s", position, _numbers(update.losses), lr, rate)

    def validation(self, metrics: Mapping[str, float], is_best: bool, predictions: Sequence[Mapping[str, Any]]) -> None:
        self._row({"step": self._progress.step, "split": "val", **metrics})
        self._session.vitals.validation = dict(metrics)
        self._publish()
        log.info("validation at step %d: %s%s", self._progress.step, _numbers(metrics), "  (best)" if is_best else "")
        for index, prediction in enumerate(predictions):
            fields = {**self._task.shown(self._val[index]), **prediction}
            log.info(
                "  %s", listed((f"{k}: {json.dumps(v, ensure_ascii=False, default=str)}" for k, v in fields.items()))
            )

    def end(self) -> None:
        progress = self._progress
        log.info("Finished at step %d%s.", progress.step, f": {progress.ended_early}" if progress.ended_early else "")

    def flush(self) -> None:
        for tracker in self._trackers:
            tracker.send()

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _row(self, row: Row) -> None:
        self._recorder.row(row)
        for tracker in self._trackers:
            tracker.row(row)

    def _publish(self) -> None:
        progress, vitals = self._progress, self._session.vitals
        vitals.step, vitals.epoch = progress.step, progress.step / self._steps_per_epoch
        vitals.examples, vitals.tokens, vitals.best = progress.examples, progress.tokens, progress.best
        vitals.step_time = time.time()
        self._session.publish()


def _numbers(values: Mapping[str, float]) -> str:
    # Scores per entity type, named f1/person, are too many for a line.
    return "  ".join(f"{name} {value:.4g}" for name, value in values.items() if "/" not in name)
