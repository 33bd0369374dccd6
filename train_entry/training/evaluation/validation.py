"""Validates the current weights, and saves a checkpoint if that fails, so that the steps before it are not lost."""

import contextlib
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from train_entry.checkpointing.output import RunOutput
from train_entry.config.loop import Validation
from train_entry.errors import InputError, PeerLost, Stopped, Superseded, suggestion
from train_entry.runs.groups import position_of
from train_entry.training.coordinator import Coordinator
from train_entry.training.evaluation.scoring import Evaluator, FailedElsewhere
from train_entry.training.evaluation.sources import ScoredSplit
from train_entry.training.losses import NotFinite
from train_entry.training.progress import LoopState
from train_entry.training.starting.session import keeping_first_error


@dataclass(frozen=True)
class Validator:
    """Validates as the experiment's `validation` section says."""

    config: Validation
    """That section, with the `mode` that the task gives its metric."""
    val: ScoredSplit
    train: ScoredSplit | None
    """The training data, for `validation.on_train`."""
    shown: Mapping[str, list[dict[str, Any]]]
    """The inputs of each source's first validation examples, to print beside their predictions."""
    precision: str

    @property
    def evaluator(self) -> Evaluator:
        return self.val.evaluator

    def scores(self, step: int) -> dict[str, float]:
        """Returns the metrics, which include a finite `loss` and the one that chooses the best model."""
        metrics = self.val.scores()
        if self.train is not None:
            metrics |= {f"train_{name}": value for name, value in self.train.scores().items()}
        if not math.isfinite(metrics["loss"]):
            raise NotFinite("validation loss", step, self.precision)
        if (name := self.config.metric) not in metrics:
            raise InputError(f"validation.metric: the task gave no {name!r}. {suggestion(name, metrics)}")
        return metrics

    def examples(self) -> list[dict[str, Any]]:
        """Returns the `shown` inputs, each with its prediction."""
        examples = []
        for name, inputs in self.shown.items():
            predictions = self.evaluator.predict(self.val.parts[name].data, len(inputs)) if inputs else []
            examples += [shown | prediction for shown, prediction in zip(inputs, predictions, strict=False)]
        return examples


class RestorePoint:
    """The loop's state at one moment, which becomes a checkpoint if a later stage of the validation fails."""

    def __init__(self, state: LoopState, output: RunOutput, coordinator: Coordinator) -> None:
        self._state = state
        self._output = output
        self._coordinator = coordinator
        self._step, self._stored, self._position = state.progress.step, state.to_stored(), state.position_and_end

    @contextlib.contextmanager
    def saved_on_error(self) -> Iterator[None]:
        """Wraps a stage. If it fails on any rank, all ranks store the checkpoint and raise. This is a collective."""
        try:
            yield
        except Exception as error:
            if isinstance(error, FailedElsewhere) or not isinstance(error, Stopped | PeerLost | Superseded):
                with keeping_first_error():
                    self._coordinator.any(True)
                    self._save(has_diverged=isinstance(error, NotFinite))
            raise
        if self._coordinator.any(False):
            self._save(has_diverged=False)
            raise FailedElsewhere("the validation failed in another process")

    @contextlib.contextmanager
    def saved_alone_on_error(self, holds_all_weights: bool) -> Iterator[None]:
        """Wraps the user's callbacks. A rank that fails waits for no other, since they may be in any collective."""
        try:
            yield
        except Exception as error:
            if holds_all_weights and not isinstance(error, Stopped | PeerLost | Superseded):
                self._store(is_wanted=True)
            raise

    def _save(self, has_diverged: bool) -> None:
        state = self._state
        has_earlier = state.saved_position is not None and state.saved_position[0] > position_of(0, False)
        # Weights that have diverged must not push the last good checkpoint out.
        keeps_earlier = self._coordinator.any(has_diverged and has_earlier)
        self._store(is_wanted=not keeps_earlier)
        self._coordinator.any(False)  # the first rank to exit ends the others, so all wait for the upload

    def _store(self, is_wanted: bool) -> None:
        state = self._state
        with keeping_first_error():
            if is_wanted and state.saved_position != self._position:
                self._output.checkpointer.save(self._step, self._stored)
            self._output.uploader.flush()
        state.saved_position = state.position_and_end  # so that no later save takes the validation for done
