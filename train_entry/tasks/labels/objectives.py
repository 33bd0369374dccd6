"""The objectives of a head that chooses labels. Each gives the targets, the loss, the scores and the predictions.

Logits are (units, labels), where a unit is a text or a word.
"""

import itertools
import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from train_entry.data.encoded import Arrays, Column, Table, ragged
from train_entry.data.labels.label_set import Labels, LabelSet
from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError
from train_entry.models.config import DEFAULT_THRESHOLD
from train_entry.tasks.base import HeadTask, Statistics
from train_entry.tasks.distillation import distillation_sum
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.labels.metrics import UNSEEN, class_report, class_scores, label_scores
from train_entry.tasks.labels.reading import is_multi_label, label_set
from train_entry.tasks.objective import Batch, Objective, own_criterion

Matching = Literal["name", "name or index", "name or unknown"]
"""How a split's labels are found among the model's. If no name fits, "name" refuses the split."""

_ROWS_AT_ONCE = 65_536


@dataclass(frozen=True)
class LabelledSplit(EncodedSplit):
    """A split whose column `labels` has a code for each label. Codes are cached, as they do not depend on the model."""

    names: np.ndarray
    """For each code, the label's name, or None."""
    ids: np.ndarray
    """For each code, the label's id. It is negative where the model has no such label."""

    def teacher_logits(self, indices: np.ndarray) -> Tensor | None:
        """Returns the teacher's logits for the examples at `indices`, which only a student's training data has."""
        column = self.table.columns.get("teacher")
        return None if column is None else torch.from_numpy(column.take(indices))


class LabelObjective(Objective):
    """Chooses exactly one label for each unit, by cross-entropy and, with `distill`, from a teacher's logits.

    Its targets are label ids, (units,). A negative id is a label that the model lacks, and adds no loss.
    """

    def __init__(self, task: HeadTask, labels: Labels, matching: Matching) -> None:
        self.task = task
        self.labels = labels
        self._keys = keys = task.model_keys
        self._distill = task.experiment.distill
        self._matching = matching
        is_own = ":" in (keys.criterion or "")
        self._criterion = own_criterion(keys.criterion, keys.criterion_params) if is_own else None
        self._weights: Tensor | None = None

    def fit(self, train: Examples) -> None:
        """Works out `model.class_weights` and `first_bias`, from how many training units have each label."""
        found, multi_label = labels_in(self.task, train), is_multi_label(self.task)
        counts = LabelSet(found.written, self._names_of(found)).counts
        units = len(train) if multi_label else sum(counts.values())
        if (given := self._keys.class_weights) == "balanced":
            self._weights = torch.tensor([self._balanced(name, counts, units) for name in self.labels.names])
        elif isinstance(given, dict):
            self._weights = torch.tensor([given.get(name, 1.0) for name in self.labels.names])
        # Most labels are absent from most rows, and a head that starts at even odds spends epochs on learning that.
        if multi_label or self._keys.is_constant:
            self.first_bias = self._best_constant_logits(counts, units)

    def encode(self, examples: Stream) -> LabelledSplit:
        """Returns a split with its inputs and its labels, and warns of the labels that the model lacks."""
        found = labels_in(self.task, examples)
        names = self._names_of(found)
        self.labels.report_unseen(found, names, self.task.is_lenient)
        # A code is a label's place in the split's survey, and None is last.
        codes = {label: code for code, label in enumerate([*examples.survey.labels, None])}
        by_code = [*(names[label] for label in found.written), None]

        def column(chunk: list[Any]) -> Arrays:
            labels = list(map(self.task.gold, chunk))
            values = np.fromiter(map(codes.__getitem__, itertools.chain.from_iterable(labels)), np.int64)
            return ragged("labels", values, np.array(list(map(len, labels))))

        encoding = self.task.encoding(examples, column)
        return LabelledSplit(encoding, np.array(by_code, dtype=object), np.array(self.labels.encode(by_code)))

    def shuffle_targets(self, table: Table) -> None:
        """Shuffles the labels over all units. With `data.multi_label`, a row's labels stay together."""
        labels, by_row = table["labels"], is_multi_label(self.task)
        order = self._shuffled_order(len(labels)) if by_row else np.arange(len(labels))
        parts = np.split(order, range(_ROWS_AT_ONCE, len(order), _ROWS_AT_ONCE))
        codes = np.concatenate([labels.take(part).astype(np.int32) for part in parts])
        if not by_row:
            codes = codes[self._shuffled_order(len(codes))]
        table.columns["labels"] = Column([ragged("labels", codes, labels.lengths[order])], "labels")

    def batch(self, data: LabelledSplit, indices: np.ndarray, inputs: Any) -> Batch:
        codes = data.table["labels"].take(indices)
        return Batch(inputs, torch.from_numpy(data.ids[codes]), data.teacher_logits(indices))

    def loss_weights(self, done: float | None) -> dict[str, float]:
        """Returns the weights of the loss terms. Validation, like a run without a teacher, has only `loss`."""
        if self._distill is None or done is None:
            return {"loss": 1.0}
        hard = done if isinstance(self._distill.hard_weight, str) else self._distill.hard_weight
        return {"hard": hard, "distillation": 1 - hard}

    def counts(self, batch: Batch) -> dict[str, int]:
        known = int((batch.labels >= 0).sum())
        return {"loss": known, "hard": known, "distillation": len(batch.labels)}

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self._criterion:
            hard = self._criterion(logits, batch.labels)
        else:
            labels, weights = batch.labels.clamp(min=-1), self._weights_for(logits)
            hard = functional.cross_entropy(logits.float(), labels, weights, ignore_index=-1, reduction="sum")
        if self._distill is None or batch.teacher is None:
            return {"loss": hard}
        return {"loss": hard, "hard": hard, "distillation": distillation_sum(self._distill, logits, batch.teacher)}

    def statistics(self, logits: Tensor, batch: Batch) -> Statistics:
        return {"confusion": Counter(zip(batch.labels.tolist(), logits.argmax(-1).tolist(), strict=True))}

    def scores(self, statistics: Statistics) -> dict[str, float]:
        return class_scores(statistics)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        return class_report(statistics, self.labels)

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        """Returns each unit's most likely label and its probability."""
        probabilities, choices = logits.float().softmax(-1).max(-1)
        pairs = zip(choices.tolist(), probabilities.tolist(), strict=True)
        return [{"prediction": self.labels.value(choice), "probability": probability} for choice, probability in pairs]

    def reference(self, data: LabelledSplit, index: int) -> Any:
        return self.labels_of(data, index)[0]

    def labels_of(self, data: LabelledSplit, index: int) -> list[Any]:
        """Returns an example's labels as predictions spell them. One that the model lacks stays as it is."""
        codes = data.table["labels"][index]
        pairs = zip(data.ids[codes].tolist(), data.names[codes], strict=True)
        return [name if id_ < 0 else self.labels.value(id_) for id_, name in pairs]

    def _names_of(self, found: LabelSet) -> dict[str, str]:
        """Maps each of a split's labels, as written, to the model's name for it."""
        if self._matching == "name or unknown":
            return matching_or_unknown(self.labels, found)
        return self.labels.matching(found, by_index=self._matching == "name or index")

    def _best_constant_logits(self, counts: Mapping[str, int], units: int) -> list[float]:
        return [math.log(max(counts.get(name, 0), 0.5) / units) for name in self.labels.names]

    def _balanced(self, name: str, counts: Mapping[str, int], units: int) -> float:
        return units / (len(counts) * counts[name]) if name in counts else 1.0

    def _weights_for(self, logits: Tensor) -> Tensor | None:
        """Returns the class weights in training only, so that validation losses compare across settings."""
        if self._weights is None or not logits.requires_grad:
            return None
        self._weights = self._weights.to(logits.device)
        return self._weights


class MultiLabelObjective(LabelObjective):
    """Chooses each label by itself, by binary cross-entropy.

    Its targets are 0 or 1, (examples, labels), followed by a column for each label that the model lacks.
    """

    def batch(self, data: LabelledSplit, indices: np.ndarray, inputs: Any) -> Batch:
        codes, known = data.table["labels"], len(self.labels)
        ids, label_counts = data.ids[codes.take(indices)], codes.lengths[indices]
        targets = np.zeros((len(indices), known - data.ids[-1]), np.float32)
        targets[np.repeat(np.arange(len(indices)), label_counts), np.where(ids >= 0, ids, known - 1 - ids)] = 1
        return Batch(inputs, torch.from_numpy(targets[:, :-1].copy()), None)  # the last column is that of None

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch.labels) * len(self.labels)}

    def losses(self, logits: Tensor, batch: Batch) -> dict[str, Tensor]:
        targets = batch.labels[:, : len(self.labels)]
        if self._criterion:
            return {"loss": self._criterion(logits, targets)}
        weights = self._weights_for(logits)
        loss = functional.binary_cross_entropy_with_logits(logits.float(), targets, reduction="sum", pos_weight=weights)
        return {"loss": loss}

    def statistics(self, logits: Tensor, batch: Batch) -> Statistics:
        targets = batch.labels
        chosen = functional.pad(self._chosen(logits).float(), (0, targets.shape[1] - len(self.labels)))
        return {
            "counts": torch.stack([targets, chosen, targets * chosen]).sum(1),
            "examples": len(targets),
            "all correct": int((chosen == targets).all(1).sum()),
        }

    def scores(self, statistics: Statistics) -> dict[str, float]:
        counts = statistics["counts"]
        f1 = [label_scores(*each)["f1"] for each in counts.T.tolist()]
        return {
            "micro_f1": label_scores(*counts.sum(1))["f1"],
            "macro_f1": sum(f1) / len(f1),
            "accuracy": statistics["all correct"] / statistics["examples"],
        } | {f"f1/{name}": value for name, value in zip(self.labels.names, f1, strict=False)}

    def report(self, statistics: Statistics) -> dict[str, Any]:
        counts, known = statistics["counts"], len(self.labels)
        rows = dict(zip(self.labels.names, counts.T.tolist(), strict=False))
        if counts.shape[1] > known:
            rows[UNSEEN] = counts[:, known:].sum(1).tolist()
        return {"report": {name: label_scores(*each) for name, each in rows.items()}}

    def predictions(self, logits: Tensor) -> list[dict[str, Any]]:
        rows = zip(self._chosen(logits).tolist(), logits.float().sigmoid().tolist(), strict=True)
        return [
            {
                "prediction": [self.labels.value(index) for index, is_chosen in enumerate(chosen) if is_chosen],
                "probabilities": dict(zip(self.labels.names, probabilities, strict=True)),
            }
            for chosen, probabilities in rows
        ]

    def reference(self, data: LabelledSplit, index: int) -> Any:
        labels = set(self.labels_of(data, index)) - {None}
        known = [label for label in map(self.labels.value, range(len(self.labels))) if label in labels]
        return known + sorted(labels.difference(known))

    def _best_constant_logits(self, counts: Mapping[str, int], units: int) -> list[float]:
        positives = np.array([counts.get(name, 0) for name in self.labels.names]).clip(0.5, units - 0.5)
        weights = 1 if self._weights is None or self._keys.control else self._weights.cpu().numpy()
        return list(np.log(weights * positives / (units - positives)))

    def _balanced(self, name: str, counts: Mapping[str, int], units: int) -> float:
        count = counts.get(name, 0)
        return (units - count) / count if 0 < count < units else 1.0

    def _chosen(self, logits: Tensor) -> Tensor:
        return logits.float().sigmoid() >= (self._keys.threshold or DEFAULT_THRESHOLD)


def label_objective(task: HeadTask, labels: Labels, matching: Matching) -> LabelObjective:
    """Returns the objective that `data.multi_label` asks for."""
    return (MultiLabelObjective if is_multi_label(task) else LabelObjective)(task, labels, matching)


def labels_in(task: HeadTask, examples: Examples) -> LabelSet:
    """Returns the labels of a split, as the task's run reads them."""
    return label_set(task, examples, task.context.build.labels_as_written)


def matching_or_unknown(labels: Labels, found: LabelSet) -> dict[str, str]:
    """Maps a split's labels to the model's by name. If none fits, they keep their own names, and count as errors."""
    try:
        return labels.matching(found, by_index=False)
    except InputError:
        return dict(found.names)
