"""The training loop: plan, prepare, count, forward, backward, step, report."""

import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

from train_entry.checkpointing.best_model import BestModel
from train_entry.checkpointing.checkpointer import Checkpointer
from train_entry.checkpointing.writer import Uploader
from train_entry.optim.schedules import LearningRate
from train_entry.training.coordinator import Coordinator
from train_entry.training.evaluation.failed_validation import RestorePoint
from train_entry.training.evaluation.selection import SelectionRules
from train_entry.training.evaluation.validation import Validator
from train_entry.training.loader import Loader
from train_entry.training.metrics_logger import MetricsLogger
from train_entry.training.progress import LoopState
from train_entry.training.train_module import TrainModule


@dataclass
class TrainingLoop:
    """Trains from wherever `state` says that the run is. `join` puts one together."""

    state: LoopState
    total_steps: int
    steps_per_epoch: int
    validate_every: int
    checkpoint_every: int | None
    loader: Loader
    coordinator: Coordinator
    learning_rate: LearningRate
    module: TrainModule
    validator: Validator | None
    rules: SelectionRules
    checkpointer: Checkpointer
    best_model: BestModel
    uploader: Uploader
    logger: MetricsLogger
    on_step: Callable[[int, Mapping[str, float]], None] = lambda step, losses: None
    on_validation: Callable[[], bool] = lambda: False
    """Returns whether to end the run."""

    @property
    def finished(self) -> bool:
        progress = self.state.progress
        is_at_end = progress.step >= self.total_steps and not progress.validation_due
        return is_at_end or bool(self.state.selection.ended_early)

    def train_to_next_validation(self) -> None:
        while not self.state.progress.validation_due:
            self.train_step()
        self.validate()

    def train_step(self) -> None:
        progress, started = self.state.progress, time.perf_counter()
        batch = self.loader.load(progress.step)
        batch = self.module.prepare(batch, progress.step)
        totals = self.coordinator.begin_step(batch)
        if totals.checkpoint_due:
            self.checkpoint()

        lr = self.learning_rate.at(progress.step, self.state.selection.reductions)
        result = self.module.train_step(batch, totals.counts, progress.step, progress.step / self.total_steps, lr)

        progress.after_step(result.losses["loss"], totals.examples, totals.tokens)
        self.state.group = self.coordinator.group
        progress.validation_due = progress.step % self.validate_every == 0 or progress.step == self.total_steps
        self.logger.log_step(result, totals, time.perf_counter() - started, self.loader.wait_seconds)
        self.on_step(progress.step, result.losses)
        if not progress.validation_due:
            self._checkpoint_if_scheduled()

    def validate(self) -> None:
        """Validates and keeps the best model. An error in that leaves a checkpoint of this step."""
        progress, selection, started = self.state.progress, self.state.selection, time.perf_counter()
        before = RestorePoint(self.state, self.checkpointer, self.uploader, self.coordinator)
        metrics: dict[str, float] = {}
        keep_model = progress.step >= self.total_steps  # without validation data, the last model is the best
        if self.validator:
            with before.saved_on_error():
                metrics = self.validator.scores(progress.step)
            with before.saved_on_error():
                examples = self.validator.examples()
            is_best = selection.observe(self.rules, progress.step, metrics[self.rules.metric])
            self.logger.log_validation(metrics, is_best, examples, time.perf_counter() - started)
            keep_model = is_best or selection.best is None  # the metric may have been undefined so far
        progress.after_validation(metrics)
        self.state.group = self.coordinator.group
        if keep_model:
            with before.saved_on_error():
                self.best_model.save(progress.step, metrics)

        after = RestorePoint(self.state, self.checkpointer, self.uploader, self.coordinator)
        with after.saved_alone_on_error(holds_all_weights=self.module.strategy.shards.world_size == 1):
            wishes_to_end = self.on_validation()
        if self.coordinator.any(wishes_to_end) and not self.finished:
            selection.ended_early = "a callback ended the run"
            if not self.validator:
                self.best_model.save(progress.step, metrics)
        self._checkpoint_if_scheduled()

    def checkpoint(self) -> None:
        """Saves a checkpoint, unless nothing has happened since the last."""
        if self.state.position_and_end != self.state.saved_position:
            self.logger.flush()
            self.checkpointer.save(self.state.progress.step, self.state.to_stored())
            self.state.saved_position = self.state.position_and_end

    def _checkpoint_if_scheduled(self) -> None:
        if self.checkpoint_every and self.state.progress.step % self.checkpoint_every == 0:
            self.checkpoint()
