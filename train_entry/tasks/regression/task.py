"""The regression task's model. Its loss and its scores are those of a `NumberObjective`."""

from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays
from train_entry.errors import InputError, listed
from train_entry.models.forward import sequence_logits, used_embedding_rows
from train_entry.models.heads import label_names, new_output_layer
from train_entry.models.text.tokenizing import tokenize
from train_entry.models.text.tokens import Tokens
from train_entry.tasks.base import Splits
from train_entry.tasks.controls import start_head
from train_entry.tasks.numbers.objective import NumberObjective, NumberSplit
from train_entry.tasks.numbers.reading import target_spreads
from train_entry.tasks.regression.spec import Example, RegressionSpec
from train_entry.tasks.transformer.task import TransformerTask

_USUAL_SPREADS = (0.1, 3.0)
"""The least and the greatest standard deviation of targets that a head of the usual size learns well."""


class Regression(RegressionSpec, TransformerTask):
    """Fine-tunes a transformer to predict one number for each target column."""

    auto_class = transformers.AutoModelForSequenceClassification
    objective: NumberObjective
    _scales: list[float]
    """What a new head's weights are multiplied by. Fine-tuning hardly moves them, so they must fit their targets."""

    def setup(self, splits: Splits) -> None:
        train, (least, most) = self.as_stream(splits.train), _USUAL_SPREADS
        self.objective = NumberObjective(self)
        self.objective.fit(train)
        self._scales = [spread if spread > most or 0 < spread < least else 1.0 for spread in target_spreads(train)]

    def head_config(self) -> dict[str, Any]:
        targets = self.data_keys.targets
        ids = {name: index for index, name in enumerate(targets)}
        return {"id2label": dict(enumerate(targets)), "label2id": ids, "problem_type": "regression"}

    def build_model(self) -> Any:
        model, is_constant = super().build_model(), self.model_keys.is_constant
        layer = new_output_layer(model, or_trained=is_constant)
        start_head(layer, self.objective.first_bias, is_constant)
        if layer is not None:
            layer.weight.detach().mul_(torch.tensor(self._scales)[:, None])
        return model

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.objective = NumberObjective(self)
        outputs, targets = label_names(model.config), self.data_keys.targets
        if len(outputs) != len(targets) or (set(outputs) == set(targets) and outputs != targets):
            raise InputError(f"data.targets: {path} gives {listed(outputs)}. Name one column for each, in that order.")
        return model

    def tokenized(self, examples: list[Example]) -> Arrays:
        return tokenize(self.tokenizer, *self.data_keys.text_lists(examples), self.max_length)

    def used_rows(self, model: Any, data: NumberSplit) -> dict[nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def logits(self, model: Any, inputs: Tokens) -> Tensor:
        return sequence_logits(model, inputs, self.adaptations)
