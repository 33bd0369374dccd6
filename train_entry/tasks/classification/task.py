"""The classification task's model and loss."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from train_entry.data.labels import Labels
from train_entry.models.forward import sequence_logits
from train_entry.models.tokens import Sequences, Tokens, tokenize
from train_entry.models.transformer_task import TransformerTask
from train_entry.tasks import classes
from train_entry.tasks.base import Draw, Examples, Splits, Statistics
from train_entry.tasks.classification.spec import ClassificationSpec


@dataclass(frozen=True)
class Encoded:
    sequences: Sequences
    labels: Tensor

    def __len__(self) -> int:
        return len(self.sequences)


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    labels: Tensor


class Classification(ClassificationSpec, TransformerTask):
    auto_class = transformers.AutoModelForSequenceClassification
    labels: Labels

    def setup(self, splits: Splits) -> None:
        self.labels = Labels.of_training_data(example.label for example in splits.train)

    def head_config(self) -> dict[str, Any]:
        names = {"id2label": dict(enumerate(self.labels.names)), "label2id": self.labels.ids}
        return names | {"problem_type": "single_label_classification"}

    def load(self, folder: Path) -> Any:
        model = super().load(folder)
        self.labels = Labels([model.config.id2label[index] for index in range(model.config.num_labels)])
        return model

    def encode(self, examples: Examples, training: bool) -> Encoded:
        labels = [example.label for example in examples]
        self.labels.report_unseen(labels)
        pairs = [example.pair for example in examples] if self.data_keys.text_pair else None
        sequences = tokenize(self.tokenizer, [example.text for example in examples], pairs, self.max_length)
        return Encoded(sequences, torch.tensor(self.labels.encode(labels)))

    def lengths(self, data: Encoded) -> np.ndarray:
        return data.sequences.lengths

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        return Batch(data.sequences.take(draw.indices), data.labels[draw.indices])

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": classes.known(batch.labels)}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        return sequence_logits(model, batch.tokens)

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": classes.cross_entropy_sum(output, batch.labels)}

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        return classes.class_statistics(output, batch.labels)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return classes.class_scores(statistics)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        return classes.class_predictions(self.forward(model, batch), self.labels)
