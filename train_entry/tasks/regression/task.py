"""The regression task's model and loss."""

import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.data.encoded.columns import Arrays
from train_entry.errors import InputError, listed
from train_entry.models.forward import sequence_logits, used_embedding_rows
from train_entry.models.heads import label_names, new_output_layer
from train_entry.models.text.tokens import Tokens, take_tokens
from train_entry.tasks.base import Draw, Examples, Splits, Statistics
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.numbers import metrics as number_metrics
from train_entry.tasks.numbers.targets import target_means
from train_entry.tasks.regression.scale import head_scales
from train_entry.tasks.regression.spec import Example, RegressionSpec
from train_entry.tasks.transformer.controls import shuffled_examples, start_head
from train_entry.tasks.transformer.criteria import own_criterion
from train_entry.tasks.transformer.sequence_head import SequenceHeadTask


@dataclass(frozen=True)
class Encoded(EncodedSplit):
    """A tokenized split, with the column `targets`."""

    donors: np.ndarray | None
    """With shuffled labels, the example whose targets each one gets."""


@dataclass(frozen=True)
class Batch:
    tokens: Tokens
    targets: Tensor
    """(examples, columns)."""


class Regression(RegressionSpec, SequenceHeadTask):
    """Fine-tunes a transformer to predict one number for each target column."""

    _means: list[float]
    _scales: list[float]

    def setup(self, splits: Splits) -> None:
        examples = self.as_stream(splits.train)
        self._means, self._scales = target_means(examples), head_scales(examples)

    def head_config(self) -> dict[str, Any]:
        targets = self.data_keys.targets
        ids = {name: index for index, name in enumerate(targets)}
        return {"id2label": dict(enumerate(targets)), "label2id": ids, "problem_type": "regression"}

    def build_model(self) -> Any:
        model, is_constant = super().build_model(), self.model_keys.is_constant
        layer = new_output_layer(model, or_trained=is_constant)
        start_head(layer, self._means, is_constant)
        if layer is not None:
            layer.weight.detach().mul_(torch.tensor(self._scales)[:, None])
        return model

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        outputs, targets = label_names(model.config), self.data_keys.targets
        if len(outputs) != len(targets) or (set(outputs) == set(targets) and outputs != targets):
            raise InputError(f"data.targets: {path} gives {listed(outputs)}. Name one column for each, in that order.")
        return model

    def encode(self, examples: Examples, training: bool) -> Encoded:
        unknown = [0.0] * len(self.data_keys.targets)

        def targets(chunk: list[Example]) -> Arrays:
            return {"targets": np.array([example.target or unknown for example in chunk], np.float32)}

        shuffles = training and self.model_keys.control == "shuffled_labels"
        donors = shuffled_examples(len(examples), self.experiment.seed) if shuffles else None
        return Encoded(self.tokenizing(self.as_stream(examples), targets), donors)

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        data.encoding.run(self.context.ranks)
        return data

    def lengths(self, data: Encoded) -> np.ndarray:
        return data.table["ids"].lengths

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        table = data.table
        targets = table["targets"].take(draw.indices if data.donors is None else data.donors[draw.indices])
        return Batch(take_tokens(table, draw.indices), torch.from_numpy(targets))

    def used_rows(self, model: Any, data: Encoded) -> dict[nn.Embedding, np.ndarray]:
        return used_embedding_rows(model, data.table["ids"], self.adaptations)

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.targets.numel()}

    def forward(self, model: Any, batch: Batch) -> Tensor:
        output = sequence_logits(model, batch.tokens, self.adaptations).to(batch.targets.device).float()
        return output.detach() if self.model_keys.is_constant else output

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return {"loss": self._criterion(output, batch.targets)}

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        return number_metrics.number_statistics(output, batch.targets)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return number_metrics.number_scores(statistics, self.data_keys.targets)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        return number_metrics.number_predictions(self.forward(model, batch), self.data_keys.targets)

    @functools.cached_property
    def _criterion(self) -> Any:
        config = self.model_keys
        if config.criterion in number_metrics.LOSSES:
            return functools.partial(number_metrics.LOSSES[config.criterion], reduction="sum")
        return own_criterion(config.criterion, config.criterion_params)
