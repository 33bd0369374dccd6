"""One validation: the scores of the current weights, and a few predictions to log."""

import math
from dataclasses import dataclass
from typing import Any

from train_entry.config.loop import Validation
from train_entry.errors import InputError, suggestion
from train_entry.training.evaluation.scoring import Evaluator
from train_entry.training.losses import NotFinite


@dataclass(frozen=True)
class Validator:
    """Validates as the experiment's `validation` section says."""

    config: Validation
    evaluator: Evaluator
    train_data: Any
    val_data: Any
    shown: list[dict[str, Any]]
    """The inputs of the first validation examples, to print beside their predictions."""
    precision: str

    def scores(self, step: int) -> dict[str, float]:
        """Returns the metrics, which include a finite `loss` and the one that chooses the best model."""
        metrics = self.evaluator.evaluate(self.val_data)
        if self.config.on_train:
            metrics |= {f"train_{name}": value for name, value in self.evaluator.evaluate(self.train_data).items()}
        if not math.isfinite(metrics["loss"]):
            raise NotFinite("validation loss", step, self.precision)
        if (name := self.config.metric) not in metrics:
            raise InputError(f"validation.metric: the task gave no {name!r}. {suggestion(name, metrics)}")
        return metrics

    def examples(self) -> list[dict[str, Any]]:
        """Returns the `shown` inputs, each with its prediction."""
        if not self.shown:
            return []
        predictions = self.evaluator.predict(self.val_data, len(self.shown))
        return [shown | prediction for shown, prediction in zip(self.shown, predictions, strict=False)]
