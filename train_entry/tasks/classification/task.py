"""The classification task's model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from train_entry.data.columns import Arrays, Table
from train_entry.models.forward import sequence_logits
from train_entry.models.padding import head_reads_padding
from train_entry.models.tokenizing import report_cut_texts, tokenize
from train_entry.models.tokens import Tokens, take_tokens
from train_entry.tasks.base import Statistics
from train_entry.tasks.classification.spec import ClassificationSpec, Example
from train_entry.tasks.labelling import Batch, LabellingTask


class Classification(ClassificationSpec, LabellingTask):
    """Fine-tunes a sequence classifier. Each example is one unit."""

    auto_class = transformers.AutoModelForSequenceClassification

    def head_config(self) -> dict[str, Any]:
        return super().head_config() | {"problem_type": self.problem_type}

    def depends_on_padding(self, hf_config: Mapping[str, Any]) -> bool:
        return super().depends_on_padding(hf_config) or head_reads_padding(hf_config)

    def tokenized(self, examples: list[Example]) -> Arrays:
        return tokenize(self.tokenizer, *self.texts_and_pairs(examples), self.max_length)

    def report_lengths(self, table: Table) -> None:
        report_cut_texts(table)

    def inputs(self, table: Table, indices: np.ndarray) -> Tokens:
        return take_tokens(table, indices)

    def logits(self, model: Any, inputs: Tokens) -> Tensor:
        return sequence_logits(model, inputs)

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        return self.choice.statistics(output, batch.labels)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return self.choice.scores(statistics)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        return self.choice.predictions(self.forward(model, batch))
