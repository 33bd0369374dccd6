"""One update of the weights: forward and backward over this process's slices, one reduction, one optimizer step."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch
from torch import nn

from train_entry.errors import InputError, TrainingError
from train_entry.tasks.base import Task
from train_entry.training.devices import DeviceTimer, seed_torch
from train_entry.training.evaluation import check_terms, mean_losses
from train_entry.training.gradients import Gradients
from train_entry.training.loader import Share
from train_entry.training.optimizers import build_optimizer, only_decays_unused_rows, trained_weights
from train_entry.training.progress import Progress
from train_entry.training.table_part import TablePart, collecting_gradients


class NotFinite(TrainingError):
    def __init__(self, what: str, step: int) -> None:
        super().__init__(
            f"The {what} is not finite at step {step}, so training stopped and the last good checkpoint is kept. "
            "Try a lower optimizer.lr, warm-up, or train.clip_norm."
        )


@dataclass(frozen=True)
class Update:
    losses: dict[str, float]
    gradient_norm: float
    compute_seconds: float


class Updater:
    def __init__(self, task: Task, model: nn.Module, used_rows: Mapping[nn.Embedding, np.ndarray]) -> None:
        self.task = task
        self.model = model.train()
        self.terms = list(task.loss_weights(0.0))
        keys = task.experiment.optimizer
        if not any(parameter.requires_grad for parameter in model.parameters()):
            raise InputError("The model has no weights to train.")
        self.tables = [
            TablePart(table, rows)
            for table, rows in used_rows.items()
            if table.weight.requires_grad and only_decays_unused_rows(keys)
        ]
        self.gradients = Gradients(trained_weights(model, self.tables), len(self.terms))
        self.optimizer = build_optimizer(keys, model, self.tables)

    def update(self, share: Share, counts: Mapping[str, float], progress: Progress, done: float, lr: float) -> Update:
        """`counts` are over all processes, and `done` is the share of the run that lies behind."""
        timer = DeviceTimer(self.task.context.device)
        train, weights = self.task.experiment.train, self.task.loss_weights(done)
        if weights.keys() != set(self.terms):
            raise InputError(
                f"The task's loss_weights() gave the terms {self.terms}, and later {list(weights)}. "
                "Give the same throughout, with weight 0 for one that rests."
            )
        self._backward(
            share, {t: weights[t] * progress.loss_scale / counts[t] for t in self.terms if counts[t]}, progress
        )
        timer.stop()

        self.gradients.reduce(self.task.context.ranks)
        losses = mean_losses(weights, dict(zip(self.terms, self.gradients.loss_sums.tolist(), strict=True)), counts)
        unscale = 1 / progress.loss_scale
        norm = self.gradients.norm() * unscale
        if not math.isfinite(losses["loss"]):
            raise NotFinite("loss", progress.step + 1)
        if not math.isfinite(norm) and (train.precision != "fp16" or progress.loss_scale < 2**-10):
            raise NotFinite("gradient", progress.step + 1)
        if train.precision == "fp16":
            progress.after_fp16_step(overflowed=not math.isfinite(norm))

        if math.isfinite(norm):
            self.gradients.scale(unscale * min(1.0, train.clip_norm / (norm + 1e-6)) if train.clip_norm else unscale)
            if train.clip_value:
                self.gradients.clamp(train.clip_value)
            self._step(lr)
        return Update(losses, norm, timer.seconds())

    def _step(self, lr: float) -> None:
        self.gradients.before_optimizer_step()
        for group in self.optimizer.param_groups:
            group["lr"] = lr
        for table in self.tables:
            table.read()
        self.optimizer.step()
        for table in self.tables:
            table.write(decay=1 - lr * self.task.experiment.optimizer.weight_decay)

    def _backward(self, share: Share, factors: Mapping[str, float], progress: Progress) -> None:
        task, context = self.task, self.task.context
        if not self.model.training:
            self.model.train()
        self.gradients.clear()
        for number, batch in share.slices:
            seed_torch(context.device, task.experiment.seed, "dropout", progress.step, number)
            with collecting_gradients(self.tables):
                self._backward_slice(context.on_device(batch), share, factors)
            self.gradients.after_micro_batch()

    def _backward_slice(self, batch: object, share: Share, factors: Mapping[str, float]) -> None:
        task = self.task
        with task.context.autocast():
            sums = task.losses(task.forward(self.model, batch), batch)
        check_terms(self.terms, losses=sums, counts=share.counts)
        for index, term in enumerate(self.terms):
            if term in sums:
                self.gradients.loss_sums[index].add_(sums[term].detach())
        scaled = [sums[term] * factor for term, factor in factors.items() if term in sums and sums[term].requires_grad]
        if scaled:
            torch.autograd.backward(scaled)
