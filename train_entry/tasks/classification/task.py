"""The classification task's model. Its loss and its scores are those of a `LabelObjective`."""

from typing import Any

import numpy as np
import transformers
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays
from train_entry.models.forward import sequence_logits, used_embedding_rows
from train_entry.models.text.tokenizing import tokenize
from train_entry.models.text.tokens import Tokens
from train_entry.tasks.base import Examples, Splits, Statistics
from train_entry.tasks.classification.spec import ClassificationSpec, Example
from train_entry.tasks.labels import distillation, heads
from train_entry.tasks.labels.objectives import LabelObjective
from train_entry.tasks.labels.split import LabelledSplit
from train_entry.tasks.transformer.task import TransformerTask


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

    def precompute(self, data: LabelledSplit, examples: Examples, training: bool) -> LabelledSplit:
        super().precompute(data, examples, training)
        return distillation.Teacher(self).with_logits(data, examples) if training and self.experiment.distill else data

    def used_rows(self, model: Any, data: LabelledSplit) -> dict[nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def logits(self, model: Any, inputs: Tokens) -> Tensor:
        return sequence_logits(model, inputs, self.adaptations)

    def loss_weights(self, done: float | None) -> dict[str, float]:
        return self.objective.loss_weights(done)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        return self.objective.report(statistics)
