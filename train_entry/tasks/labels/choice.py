"""How a head's logits, (units, labels), become a loss, scores and predictions: for one label a unit, or for any."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.data.labels import Labels
from train_entry.models.config import DEFAULT_THRESHOLD, LabelLoss
from train_entry.tasks.base import Statistics
from train_entry.tasks.labels import metrics as label_metrics

Criterion = Callable[[Tensor, Tensor], Tensor]


class OneLabel:
    """Each unit has exactly one label. Its targets are label ids, (units,)."""

    def __init__(self, labels: Labels, keys: LabelLoss, criterion: Criterion | None) -> None:
        self.labels = labels
        self._keys = keys
        self._criterion = criterion
        self._weights: Tensor | None = None

    def first_bias(self, counts: Mapping[str, int], units: int) -> list[float]:
        """Returns the logits that are best for a model that sees no input."""
        return [math.log(max(counts.get(name, 0), 0.5) / units) for name in self.labels.names]

    def weigh(self, counts: Mapping[str, int], units: int) -> None:
        """Works out `model.class_weights`, from how many of the training units have each label."""
        if (given := self._keys.class_weights) == "balanced":
            self._weights = torch.tensor(
                [self._balanced(counts.get(name, 0), counts, units) for name in self.labels.names]
            )
        elif isinstance(given, dict):
            self._weights = torch.tensor([given.get(name, 1.0) for name in self.labels.names])

    def targets(self, ids: np.ndarray, lengths: np.ndarray, lowest_id: int) -> Tensor:
        """Returns a batch's targets. `ids` has `lengths` label ids for each example, and none is below `lowest_id`."""
        return torch.from_numpy(ids)

    def count(self, targets: Tensor) -> int:
        return label_metrics.count_known(targets)

    def loss_sum(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self._criterion:
            return self._criterion(logits, targets)
        return label_metrics.cross_entropy_sum(logits, targets, self._weights_for(logits))

    def statistics(self, logits: Tensor, targets: Tensor) -> Statistics:
        return label_metrics.class_statistics(logits, targets)

    def scores(self, statistics: Statistics) -> dict[str, float]:
        return label_metrics.class_scores(statistics)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        return label_metrics.class_report(statistics, self.labels)

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        return label_metrics.class_predictions(logits, self.labels)

    def _balanced(self, count: int, counts: Mapping[str, int], units: int) -> float:
        return units / (len(counts) * count) if count else 1.0

    def _weights_for(self, logits: Tensor) -> Tensor | None:
        """They only shape the gradient, so that validation losses can be compared across settings."""
        if self._weights is None or not logits.requires_grad:
            return None
        self._weights = self._weights.to(logits.device)
        return self._weights


class AnyLabels(OneLabel):
    """Each example has any number of labels. Its targets are 0 or 1, (examples, labels and then unseen labels)."""

    def first_bias(self, counts: Mapping[str, int], units: int) -> list[float]:
        positives = np.array([counts.get(name, 0) for name in self.labels.names]).clip(0.5, units - 0.5)
        weights = 1 if self._weights is None or self._keys.control else self._weights.cpu().numpy()
        return list(np.log(weights * positives / (units - positives)))

    def targets(self, ids: np.ndarray, lengths: np.ndarray, lowest_id: int) -> Tensor:
        known = len(self.labels)
        targets = np.zeros((len(lengths), known - lowest_id), np.float32)
        targets[np.repeat(np.arange(len(lengths)), lengths), np.where(ids >= 0, ids, known - 1 - ids)] = 1
        return torch.from_numpy(targets[:, :-1].copy())  # the lowest id is that of a row without labels

    def count(self, targets: Tensor) -> int:
        return len(targets) * len(self.labels)

    def loss_sum(self, logits: Tensor, targets: Tensor) -> Tensor:
        targets = targets[:, : len(self.labels)]
        if self._criterion:
            return self._criterion(logits, targets)
        weights = self._weights_for(logits)
        return functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum", pos_weight=weights)

    def statistics(self, logits: Tensor, targets: Tensor) -> Statistics:
        chosen = functional.pad(self._chosen(logits).float(), (0, targets.shape[1] - len(self.labels)))
        return {
            "counts": torch.stack([targets, chosen, targets * chosen]).sum(1),
            "examples": len(targets),
            "all correct": int((chosen == targets).all(1).sum()),
        }

    def scores(self, statistics: Statistics) -> dict[str, float]:
        counts = statistics["counts"]
        f1 = [label_metrics.label_scores(*each)["f1"] for each in counts.T.tolist()]
        return {
            "micro_f1": label_metrics.label_scores(*counts.sum(1))["f1"],
            "macro_f1": sum(f1) / len(f1),
            "accuracy": statistics["all correct"] / statistics["examples"],
        } | {f"f1/{name}": value for name, value in zip(self.labels.names, f1, strict=False)}

    def report(self, statistics: Statistics) -> dict[str, Any]:
        counts, known = statistics["counts"], len(self.labels)
        rows = dict(zip(self.labels.names, counts.T.tolist(), strict=False))
        if counts.shape[1] > known:
            rows[label_metrics.UNSEEN] = counts[:, known:].sum(1).tolist()
        return {"report": {name: label_metrics.label_scores(*each) for name, each in rows.items()}}

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        rows = zip(self._chosen(logits).tolist(), logits.float().sigmoid().tolist(), strict=True)
        return [
            {
                "prediction": [self.labels.value(index) for index, is_chosen in enumerate(chosen) if is_chosen],
                "probabilities": dict(zip(self.labels.names, probabilities, strict=True)),
            }
            for chosen, probabilities in rows
        ]

    def _balanced(self, count: int, counts: Mapping[str, int], units: int) -> float:
        return (units - count) / count if 0 < count < units else 1.0

    def _chosen(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() >= (self._keys.threshold or DEFAULT_THRESHOLD)
