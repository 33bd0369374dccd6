"""The classification task's model."""

from typing import Any

import numpy as np
from torch import Tensor

from train_entry.data.encoded.columns import Table
from train_entry.models.forward import sequence_logits
from train_entry.models.text.tokens import Tokens, take_tokens
from train_entry.tasks.base import Statistics
from train_entry.tasks.classification.spec import ClassificationSpec
from train_entry.tasks.labels.labelling import Batch, LabellingTask
from train_entry.tasks.transformer.sequence_head import SequenceHeadTask


class Classification(ClassificationSpec, SequenceHeadTask, LabellingTask):
    """Fine-tunes a sequence classifier. Each example is one unit."""

    def head_config(self) -> dict[str, Any]:
        return super().head_config() | {"problem_type": self.problem_type}

    def inputs(self, table: Table, indices: np.ndarray) -> Tokens:
        return take_tokens(table, indices)

    def logits(self, model: Any, inputs: Tokens) -> Tensor:
        return sequence_logits(model, inputs, self.adaptations)

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        return self.choice.statistics(output, batch.labels)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return self.choice.scores(statistics)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        return self.choice.predictions(self.forward(model, batch))
