"""What classification and tagging share: each unit, a text or a word, gets one label, perhaps from a teacher."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.encoded.columns import Column, Table
from train_entry.data.labels import Labels, LabelSet
from train_entry.data.reading import refuse_or_warn
from train_entry.errors import InputError, listed, quoted
from train_entry.models.forward import used_embedding_rows
from train_entry.models.heads import label_names, new_output_layer
from train_entry.models.sources import ModelSource, source_of
from train_entry.tasks.base import Draw, Examples, Splits, Statistics
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.labels.choice import AnyLabels, OneLabel
from train_entry.tasks.labels.distillation import distillation_sum
from train_entry.tasks.labels.labelled import LabelledSpec
from train_entry.tasks.labels.teacher import TEACHER_KEY, Teacher
from train_entry.tasks.transformer.controls import shuffled_labels, start_head
from train_entry.tasks.transformer.criteria import check_takes_labels, own_criterion
from train_entry.tasks.transformer.task import TransformerTask

_DECLARED = "labels_are_declared"
_FOR_NUMBERS = "To predict numbers, use task: regression with data.targets."


@dataclass(frozen=True)
class Encoded(EncodedSplit):
    """A tokenized split. Its column `labels` has a code for each unit, which does not depend on the model."""

    gold: np.ndarray
    """For each code, the label's name, or None."""
    label_ids: np.ndarray
    """For each code, the label's id. It is negative where the model has no such label."""
    teacher: Column | None = None
    """The teacher's logits, one row for each unit, in a student's training data."""
    shuffled: Column | None = None
    """What takes the place of the column `labels`, with `model.control: shuffled_labels`."""


@dataclass(frozen=True)
class Batch:
    """The examples of one batch, with the labels of their units."""

    inputs: Any
    unit_counts: np.ndarray
    """The number of units in each example, (examples,)."""
    gold: np.ndarray
    """Each unit's label name, or None, (units,)."""
    labels: Tensor
    """Each unit's label id, (units,), or with `data.multi_label` a 0 or a 1 for each label, (examples, labels)."""
    teacher: Tensor | None
    """The teacher's logits, (units, labels)."""


class LabellingTask(LabelledSpec, TransformerTask):
    """A transformer task that chooses one label for each unit of an example."""

    labels: Labels
    choice: OneLabel
    is_external = False
    """Whether the model came through `--model` or is a teacher, so that the data may give its labels by index."""

    @property
    def problem_type(self) -> str:
        """What transformers calls this kind of head."""
        return "multi_label_classification" if self.is_multi_label else "single_label_classification"

    def inputs(self, table: Table, indices: np.ndarray) -> Any:
        """Returns the tokenized examples at `indices`, as `logits` takes them."""
        raise NotImplementedError

    def logits(self, model: Any, inputs: Any) -> Tensor:
        """Returns the logits of a batch's units, (units, labels)."""
        raise NotImplementedError

    def setup(self, splits: Splits) -> None:
        self._check_keys()
        found = self.training_labels(splits, self.context.build.labels_as_written)
        if distill := self.experiment.distill:
            teacher = source_of(distill.teacher, self.context.revisions, TEACHER_KEY)
            self._adopt_labels(teacher, found, TEACHER_KEY, "Choose a teacher for these labels.")
        elif self.origin and self.origin_task == self.experiment.task:
            advice = "For a new head on its encoder, remove train.init_from, and name that run in model.pretrained."
            self._adopt_labels(self.origin, found, "train.init_from", advice)
        else:
            self.labels = Labels.of_training_data(found)
        if (count := self.model_keys.config.get("num_labels", len(self.labels))) != len(self.labels):
            raise InputError(
                f"model.config.num_labels: it is {quoted(count)}, and the task has {len(self.labels)} labels. "
                f"Remove the key. {_FOR_NUMBERS}"
            )
        counts = self.label_counts(splits.train, self._names_of(found))
        self.choice = self._new_choice()
        self.choice.weigh(*counts)
        self._first_bias = self.choice.first_bias(*counts)

    def build_model(self) -> Any:
        model, is_constant = super().build_model(), self.model_keys.is_constant
        # Most labels are absent from most rows, and a head that starts at even odds spends epochs on learning that.
        if self.is_multi_label or is_constant:
            start_head(new_output_layer(model, or_trained=is_constant), self._first_bias, is_constant)
        return model

    def head_config(self) -> dict[str, Any]:
        order = {_DECLARED: True} if self.labels.are_declared else {}
        return {"id2label": dict(enumerate(self.labels.names)), "label2id": self.labels.ids} | order

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.labels = Labels(label_names(model.config), getattr(model.config, _DECLARED, False))
        self.is_external, self.choice = True, self._new_choice()
        if len(self.labels) < 2:
            raise InputError(f"{path} gives one number, and chooses no label. Name a model with two labels or more.")
        if model.config.problem_type not in (None, self.problem_type):
            reading = (
                "any labels, each by itself" if self.is_multi_label else "one label: the one with the highest logit"
            )
            trained_for = model.config.problem_type
            advice = _FOR_NUMBERS if trained_for == "regression" else "Set data.multi_label to fit it."
            refuse_or_warn(
                f"{path} was trained for {trained_for}, and is read as choosing {reading}. {advice}", self.is_lenient
            )
        return model

    def load(self, folder: Path) -> Any:
        model = super().load(folder)
        self.is_external = False
        return model

    def encode(self, examples: Examples, training: bool) -> Encoded:
        stream = self.as_stream(examples)
        found = self.label_set(stream, self.context.build.labels_as_written)
        names = self._names_of(found)
        self.labels.report_unseen(found, names, self.is_lenient)
        gold = [*(names[label] for label in found.written), None]
        encoding = self.tokenizing(stream, self.label_coder(stream))
        return Encoded(encoding, np.array(gold, dtype=object), np.array(self.labels.encode(gold)))

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        """Tokenizes the split, and adds the teacher's logits to the training data of a student."""
        data.encoding.run(self.context.ranks)
        if training and self.model_keys.control == "shuffled_labels":
            data = replace(
                data, shuffled=shuffled_labels(data.table["labels"], self.experiment.seed, self.is_multi_label)
            )
        distill = self.experiment.distill
        if not training or distill is None:
            return data
        teacher = Teacher(type(self), self.experiment, self.context)
        logits = teacher.logits(self.as_stream(examples))
        return replace(data, teacher=logits)

    def lengths(self, data: Encoded) -> np.ndarray:
        return data.table["ids"].lengths

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        column = data.table["labels"] if data.shuffled is None else data.shuffled
        codes, unit_counts = column.take(draw.indices), column.lengths[draw.indices].astype(np.int64)
        teacher = None if data.teacher is None else torch.from_numpy(data.teacher.take(draw.indices))
        labels = self.choice.targets(data.label_ids[codes], unit_counts, data.label_ids[-1])
        return Batch(self.inputs(data.table, draw.indices), unit_counts, data.gold[codes], labels, teacher)

    def used_rows(self, model: Any, data: Encoded) -> dict[torch.nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def loss_weights(self, done: float | None) -> dict[str, float]:
        distill = self.experiment.distill
        if distill is None or done is None:
            return {"loss": 1.0}
        hard = done if isinstance(distill.hard_weight, str) else distill.hard_weight
        return {"hard": hard, "distillation": 1 - hard}

    def counts(self, batch: Batch) -> dict[str, int]:
        known = self.choice.count(batch.labels)
        return {"loss": known, "hard": known, "distillation": len(batch.labels)}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        logits = self.logits(model, batch.inputs).to(batch.labels.device)
        return logits.detach() if self.model_keys.is_constant else logits

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        hard = self.choice.loss_sum(output, batch.labels)
        if batch.teacher is None or self.experiment.distill is None:
            return {"loss": hard}
        return {
            "loss": hard,
            "hard": hard,
            "distillation": distillation_sum(self.experiment.distill, output, batch.teacher),
        }

    def report(self, statistics: Statistics) -> dict[str, Any]:
        return self.choice.report(statistics)

    def _new_choice(self) -> OneLabel:
        keys = self.model_keys
        criterion = own_criterion(keys.criterion, keys.criterion_params) if keys.criterion else None
        return (AnyLabels if self.is_multi_label else OneLabel)(self.labels, keys, criterion)

    def _names_of(self, found: LabelSet) -> dict[str, str]:
        return self.labels.matching(found, self.is_external or bool(self.experiment.distill))

    def _check_keys(self) -> None:
        """Refuses the keys that ask for another kind of head."""
        model_config = self.model_keys
        if model_config.criterion and not self.is_multi_label:
            check_takes_labels(model_config.criterion, f"Remove the key. {_FOR_NUMBERS}")
        problem_type = model_config.config.get("problem_type")
        if problem_type not in (None, self.problem_type) and not self.as_first_release:
            advice = (
                _FOR_NUMBERS if problem_type == "regression" else "data.multi_label decides how many labels a row has."
            )
            raise InputError(
                f"model.config.problem_type: this run is a {self.problem_type}, and cannot train for "
                f"{quoted(problem_type)}. Remove the key. {advice}"
            )
        for name in sorted({"id2label", "label2id"} & model_config.config.keys()):
            log.warning("model.config.%s has no effect, because the labels are named in the data. Remove it.", name)

    def _adopt_labels(self, source: ModelSource, found: LabelSet, key: str, advice: str) -> None:
        """Takes the labels of a trained model, which must know all that were `found` in the training data."""
        if source.is_adapter:
            source.base_record()  # refuses an adapter that podtrain did not save
        hf_config = source.read_json()
        if not hf_config:
            raise InputError(f"{key}: {source.name} has no config.json that can be read. Name a fine-tuned model.")
        id2label = hf_config.get("id2label") or {
            index: f"LABEL_{index}" for index in range(hf_config.get("num_labels", 2))
        }
        self.labels = Labels([str(id2label[index]) for index in sorted(id2label, key=int)], _DECLARED in hf_config)
        try:
            names = self.labels.matching(found, by_index=key == TEACHER_KEY)
        except InputError:
            if key == TEACHER_KEY:  # the message names the indices that would do
                raise
            names = dict(found.names)
        if unknown := sorted(label for label, name in names.items() if name not in self.labels.ids):
            raise InputError(
                f"{key}: its labels are {listed(self.labels.names)}; data.train has {quoted(unknown[0])}. {advice}"
            )
