"""The classification task's model, loss and scores."""

from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays, Table
from train_entry.models.forward import sequence_logits, used_embedding_rows
from train_entry.models.text.tokenizing import tokenize
from train_entry.models.text.tokens import Tokens, take_tokens
from train_entry.tasks.base import Draw, Examples, Splits, Statistics
from train_entry.tasks.classification.spec import ClassificationSpec, Example
from train_entry.tasks.labels import distillation, heads
from train_entry.tasks.labels.objectives import LabelObjective
from train_entry.tasks.labels.split import LabelledSplit
from train_entry.tasks.transformer.task import TransformerTask


@dataclass(frozen=True)
class Batch:
    """Packed texts with their targets and, in a student's training, the teacher's logits."""

    inputs: Tokens
    labels: Tensor
    teacher: Tensor | None


class Classification(ClassificationSpec, TransformerTask):
    """Fine-tunes a sequence classifier, on the true labels and perhaps on a teacher's logits."""

    auto_class = transformers.AutoModelForSequenceClassification
    objective: LabelObjective

    def setup(self, splits: Splits) -> None:
        self.objective = heads.objective_for_training(self, splits.train)

    def head_config(self) -> dict[str, Any]:
        return heads.labels_config(self.objective.labels) | {"problem_type": heads.problem_type(self)}

    def build_model(self) -> Any:
        return heads.with_first_bias(super().build_model(), self.objective, self.model_keys.is_constant)

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.objective = heads.objective_of_trained(self, model.config, path)
        return model

    def tokenized(self, examples: list[Example]) -> Arrays:
        return tokenize(self.tokenizer, *self.data_keys.text_lists(examples), self.max_length)

    def encode(self, examples: Examples, training: bool) -> LabelledSplit:
        return self.objective.encode(examples, training, self.tokenizing)

    def precompute(self, data: LabelledSplit, examples: Examples, training: bool) -> LabelledSplit:
        super().precompute(data, examples, training)
        return distillation.Teacher(self).with_logits(data, examples) if training and self.experiment.distill else data

    def inputs(self, table: Table, indices: np.ndarray) -> Tokens:
        return take_tokens(table, indices)

    def batch(self, data: LabelledSplit, draw: Draw) -> Batch:
        labels = self.objective.targets(data, draw.indices)
        return Batch(self.inputs(data.table, draw.indices), labels, data.teacher_logits(draw.indices))

    def used_rows(self, model: Any, data: LabelledSplit) -> dict[nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def logits(self, model: Any, inputs: Tokens) -> Tensor:
        return sequence_logits(model, inputs, self.adaptations)

    def forward(self, model: Any, batch: Batch) -> Tensor:
        logits = self.logits(model, batch.inputs).to(batch.labels.device)
        return logits.detach() if self.model_keys.is_constant else logits

    def loss_weights(self, done: float | None) -> dict[str, float]:
        return distillation.term_weights(self.experiment.distill, done)

    def counts(self, batch: Batch) -> dict[str, int]:
        return distillation.term_counts(self.objective.count(batch.labels), len(batch.labels))

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        hard = self.objective.loss_sum(output, batch.labels)
        return distillation.term_sums(self.experiment.distill, hard, output, batch.teacher)

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        return self.objective.statistics(output, batch.labels)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return self.objective.scores(statistics)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        return self.objective.report(statistics)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        return self.objective.predictions(self.forward(model, batch))
