"""The model, its optimizer and the loss scale, and one update of the weights."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from torch import autograd

from train_entry.context import Context
from train_entry.distributed.devices import DeviceTimer
from train_entry.distributed.strategy import ParallelStrategy
from train_entry.errors import InputError
from train_entry.optim.loss_scaler import LossScaler
from train_entry.optim.optimizers import build_optimizer, only_decays_unused_rows, set_learning_rate, trained_weights
from train_entry.optim.trainable_rows import TrainableRows, collecting_gradients
from train_entry.tasks.base import Task
from train_entry.tasks.step import TrainingStep, seed_dropout
from train_entry.training.loader import RankBatch
from train_entry.training.losses import NotFinite, check_terms, mean_losses, real_counts


@dataclass(frozen=True)
class StepResult:
    """What one update gave. The losses and the norm are those of the whole batch."""

    losses: dict[str, float]
    gradient_norm: float
    lr: float
    compute_seconds: float
    """This rank's forward and backward time, without its wait for the others."""


@dataclass(frozen=True)
class Update:
    """The numbers that turn a step's reduced gradient into new weights."""

    group: int
    step: int
    """It is -1 for the weights that the group has loaded or begun with."""
    factor: float | None
    """What the gradient is multiplied by. It is None if the gradient overflowed, and so is not applied."""
    lr: float


class TrainModule:
    """Runs forward and backward over this rank's micro-batches, reduces once, and steps the optimizer."""

    def __init__(self, task: Task, train_data: Any, context: Context, strategy: ParallelStrategy) -> None:
        experiment, model = task.experiment, strategy.state.model
        used_rows = {} if context.is_sharded else task.used_rows(model, train_data)
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no weights to train.")
        self.model = model.train()
        self.strategy = strategy
        self.loss_terms = list(task.loss_weights(0.0))
        self.scaler = LossScaler.for_precision(context.precision)
        self.group = 0
        self.last_update: Update | None = None
        """The update that gave these weights. Two ranks compare it to know whether their weights belong together."""
        self._begun: tuple[int, int] | None = None
        self._task = task
        self._context = context
        self._config, self._seed = experiment.train, experiment.seed
        self._weight_decay = experiment.optimizer.weight_decay
        self._tables = [
            TrainableRows(table, rows)
            for table, rows in used_rows.items()
            if table.weight.requires_grad and only_decays_unused_rows(experiment.optimizer)
        ]
        self.optimizer = build_optimizer(experiment.optimizer, model, self._tables)

    def track_gradients(self, micro_batches: int) -> Sequence[int]:
        """Prepares for steps of so many micro-batches, and returns the numbers of those that this rank computes."""
        weights, self._begun = trained_weights(self.model, self._tables), None
        return self.strategy.track_gradients(weights, len(self.loss_terms), micro_batches)

    def prepare(self, batch: RankBatch, step: int) -> RankBatch:
        """Returns the batch as the task's `prepare_step` gives it, with this rank's counts."""
        self._set_training_mode()
        micro_batches = TrainingStep(self._task, self.model, self._context, batch.micro_batches, step).prepare()
        counts: dict[str, float] = defaultdict(float)
        for micro_batch in micro_batches.values():
            for term, count in real_counts(self._task.counts(micro_batch)).items():
                counts[term] += count
        return replace(batch, micro_batches=micro_batches, counts=dict(counts))

    def train_step(
        self, batch: RankBatch, counts: Mapping[str, float], step: int, done: float, lr: float
    ) -> StepResult:
        """Updates the weights. `counts` are over all ranks, and `done` is step / total_steps."""
        timer, self._begun = DeviceTimer(self._context.device), (self.group, step)
        weights = self._loss_weights(done)
        scale = self.scaler.loss_scale
        factors = {term: weights[term] * scale / counts[term] for term in self.loss_terms if counts[term]}
        self._accumulate_gradients(batch, factors, step)
        timer.stop()

        sums, scaled_norm = self.strategy.finish_backward()
        losses = mean_losses(weights, dict(zip(self.loss_terms, sums, strict=True)), counts)
        unscale = 1 / scale
        norm = scaled_norm * unscale
        if not math.isfinite(losses["loss"]):
            raise NotFinite("loss", step + 1, self._context.precision)
        is_fp16, overflowed = self._context.precision == "fp16", not math.isfinite(norm)
        if overflowed and not (is_fp16 and self.scaler.can_shrink):
            raise NotFinite("gradient", step + 1, self._context.precision)
        if is_fp16:
            self.scaler.update(overflowed)

        clip_norm = self._config.clip_norm
        factor = unscale * min(1.0, clip_norm / (norm + 1e-6)) if clip_norm else unscale
        self._apply(Update(self.group, step, None if overflowed else factor, lr))
        return StepResult(losses, norm, lr, timer.seconds())

    def catch_up(self, update: Update | None) -> bool:
        """Makes a sharded model's update that another rank has made, if this one was cut off just before it.

        The gradient of a step is whole on every rank before any applies it. Returns whether the weights are now those
        of that update.
        """
        if update and self._begun == (update.group, update.step):
            self._apply(update)
        return update is not None and update == self.last_update

    def record_last_update(self, update: Update | None) -> None:
        """Records which update the weights are now from. None means that they are not to be trusted."""
        self.last_update, self._begun = update, None

    def _apply(self, update: Update) -> None:
        if update.factor is not None:
            self.strategy.finalise_gradients(update.factor, self._config.clip_value)
            if self._config.exact:  # otherwise a rank's random state would follow from its own last micro-batch
                self._context.seed(self._seed, "update", update.step)
            self._step_optimizer(update.lr)
        self.record_last_update(update)

    def _loss_weights(self, done: float) -> dict[str, float]:
        weights = self._task.loss_weights(done)
        if weights.keys() != set(self.loss_terms):
            raise InputError(
                f"The task's loss_weights() gave the terms {self.loss_terms}, and later {list(weights)}. "
                "Give the same throughout, with weight 0 for one that rests."
            )
        return weights

    def _set_training_mode(self) -> None:
        if not self.model.training:  # the call visits every module
            self.model.train()

    def _accumulate_gradients(self, batch: RankBatch, factors: Mapping[str, float], step: int) -> None:
        def forward_backward(number: int) -> None:
            seed_dropout(self._context, self._seed, step, number)
            with collecting_gradients(self._tables):
                self._forward_backward(self._context.to_device(batch.micro_batches[number]), batch, factors)

        self._set_training_mode()  # `prepare_step` may have left it
        self.strategy.accumulate(batch.micro_batches.keys(), forward_backward)

    def _forward_backward(self, micro_batch: Any, batch: RankBatch, factors: Mapping[str, float]) -> None:
        with self._context.autocast():
            sums = self._task.losses(self._task.forward(self.model, micro_batch), micro_batch)
        check_terms(self.loss_terms, sums, batch.counts)
        for index, term in enumerate(self.loss_terms):
            if term in sums:
                self.strategy.add_loss(index, sums[term])
        scaled = [sums[term] * factor for term, factor in factors.items() if term in sums and sums[term].requires_grad]
        if scaled:
            autograd.backward(scaled)

    def _step_optimizer(self, lr: float) -> None:
        set_learning_rate(self.optimizer, lr)
        for table in self._tables:
            table.copy_from_table()
        self.optimizer.step()
        for table in self._tables:
            table.copy_to_table(decay=1 - lr * self._weight_decay)
