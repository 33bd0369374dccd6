"""The probe task's model, loss and scores."""

import functools
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays, Column
from train_entry.data.labels.label_set import Labels, LabelSet
from train_entry.data.streams import Stream
from train_entry.errors import InputError, quoted
from train_entry.models.text.tokenizing import tokenize
from train_entry.storage import Location
from train_entry.storage.records import Record
from train_entry.tasks.base import Draw, Examples, Splits, Statistics, Task, load_weights
from train_entry.tasks.controls import start_head
from train_entry.tasks.criteria import check_takes_labels
from train_entry.tasks.encoded import ColumnMaker
from train_entry.tasks.labels.objectives import LabelObjective, label_objective, matching_or_unknown
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.numbers.objective import NumberObjective
from train_entry.tasks.objective import Batch
from train_entry.tasks.probe.embedding import Embedder
from train_entry.tasks.probe.spec import Example, ProbeModel, ProbeSpec

_LANGUAGE_MODEL = "language_model"
_SHAPE = "probe.json"
_PAIR_FEATURES = 4


class Shape(Record):
    """The record beside a saved head: the width of its input, and its labels if it has any."""

    format: int = 1
    inputs: int
    labels: list[str]
    labels_are_declared: bool = False


@dataclass(frozen=True)
class Encoded:
    """A split as the objective has encoded it and, once `precompute` has run, its input vectors."""

    targets: Any
    vectors: Column | None = None

    def __len__(self) -> int:
        return len(self.targets)


class Head(nn.Module):
    """One or two linear layers, from (examples, inputs) to (examples, outputs)."""

    def __init__(self, config: ProbeModel, inputs: int, outputs: int) -> None:
        super().__init__()
        has_hidden_layer = config.type == "double_linear"
        self.hidden = nn.Linear(inputs, config.dim_hidden) if has_hidden_layer else None
        self.output = nn.Linear(config.dim_hidden if has_hidden_layer else inputs, outputs)
        self.activation = getattr(functional, config.activation)
        self.dropout = nn.Dropout(config.dropout)

    def forward(self, vectors: Tensor) -> Tensor:
        if self.hidden is not None:
            vectors = self.activation(self.hidden(self.dropout(vectors)))
        output: Tensor = self.output(self.dropout(vectors))
        return output


class Probe(ProbeSpec, Task):
    """Trains a head on fixed vectors: embeddings of texts, or numeric columns."""

    labels: Labels
    """The head's labels, of which a probe for numbers has none."""
    inputs: int
    objective: LabelObjective | NumberObjective

    @functools.cached_property
    def embedder(self) -> Embedder | None:
        return Embedder(self, self.context) if self.model_keys.language_model else None

    def setup(self, splits: Splits) -> None:
        if self.classifies and ":" in self.model_keys.criterion and not self.data_keys.multi_label:
            check_takes_labels(self.model_keys.criterion, "To predict numbers, remove model.classifies.")
        labels = Labels.of_training_data(self._training_labels(splits)) if self.classifies else Labels([])
        self._choose_objective(labels)
        if self.classifies or self.model_keys.is_constant:
            self.objective.fit(splits.train)
        self.inputs = self.embedder.width() if self.embedder else len(self.data_keys.features or ())
        if self.data_keys.text_pair:
            self.inputs *= _PAIR_FEATURES

    def prepare_preview(self) -> None:
        assert self.embedder
        self.tokenizer, self.max_length = self.embedder.tokenizer_alone()

    def tokenized(self, examples: list[Example]) -> Arrays:
        """Tokenizes for `validate --data`. A pair's texts are embedded apart, so the longer one stands for both."""
        texts = [max(each.input, key=len) if isinstance(each.input, tuple) else str(each.input) for each in examples]
        return tokenize(self.tokenizer, texts, None, self.max_length)

    def build_model(self) -> Head:
        head = Head(self.model_keys, self.inputs, len(self.labels) or len(self.data_keys.targets))
        if self.objective.first_bias:
            start_head(head.output, self.objective.first_bias, self.model_keys.is_constant)
        return head

    def hidden_size(self, model: Head) -> int:
        return model.output.in_features

    def encode(self, examples: Examples, training: bool) -> Encoded:
        return Encoded(self.objective.encode(examples, training, self._encoding_rows))

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        """Adds the input vectors. The ranks divide the embedding of texts."""
        table = data.targets.encoding.run(self.context.ranks)
        vectors = self.embedder.embed(self.as_stream(examples)) if self.embedder else table["features"]
        return replace(data, vectors=vectors)

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        assert data.vectors is not None
        vectors = torch.from_numpy(data.vectors.take(draw.indices))
        if self.data_keys.text_pair:
            first, second = vectors.unbind(1)
            vectors = torch.cat([first, second, (first - second).abs(), first * second], dim=1)
        return self.objective.batch(data.targets, draw.indices, vectors)

    def counts(self, batch: Batch) -> dict[str, int]:
        return self.objective.counts(batch)

    def forward(self, model: Head, batch: Batch) -> Any:
        output = model(batch.inputs)
        return output.detach() if self.model_keys.is_constant else output

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        return self.objective.losses(output, batch)

    def statistics(self, model: Head, output: Tensor, batch: Batch) -> Statistics:
        return self.objective.statistics(output, batch)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return self.objective.scores(statistics)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        if isinstance(self.objective, NumberObjective):
            raise InputError("--report: this probe predicts numbers, so there are no labels to report on.")
        return self.objective.report(statistics)

    def predictions(self, model: Head, batch: Batch) -> list[dict[str, Any]]:
        return self.objective.predictions(model(batch.inputs))

    def save(self, model: Head, folder: Path) -> None:
        super().save(model, folder)
        shape = Shape(inputs=self.inputs, labels=self.labels.names, labels_are_declared=self.labels.are_declared)
        shape.write(Location(str(folder / _SHAPE)))

    def attachments(self) -> dict[str, Path]:
        return {f"{_LANGUAGE_MODEL}/{file.name}": file for file in (self.embedder.files() if self.embedder else [])}

    def load(self, folder: Path) -> Head:
        shape = Shape.required(Location(str(folder / _SHAPE)))
        self.inputs = shape.inputs
        self._choose_objective(Labels(shape.labels, shape.labels_are_declared))
        if self.embedder and (folder / _LANGUAGE_MODEL).is_dir():
            self.embedder.path = ModelPath(str(folder / _LANGUAGE_MODEL))
        return load_weights(self.build_model(), folder)

    def continue_from(self, folder: Path, splits: Splits) -> Head:
        if not (folder / _SHAPE).exists():
            raise InputError("train.init_from: that run is no probe. To probe its model, use model.language_model.")
        self.setup(splits)
        shape = Shape.required(Location(str(folder / _SHAPE)))
        earlier = Labels(shape.labels, shape.labels_are_declared)
        if bool(earlier.names) != self.classifies:
            raise InputError("train.init_from: one of the two probes predicts labels, and the other numbers.")
        names = matching_or_unknown(earlier, self._training_labels(splits))
        if new := sorted(name for name in names.values() if name not in earlier.ids):
            raise InputError(
                f"train.init_from: that run does not know the label {quoted(new[0])} of data.train. "
                "A probe is only its head, so remove train.init_from to train a new one."
            )
        if self.classifies:
            self._choose_objective(earlier)
            self.objective.fit(splits.train)
        return load_weights(self.build_model(), folder)

    def _training_labels(self, splits: Splits) -> LabelSet:
        return label_set(self, splits.train, self.context.build.labels_as_written)

    def _choose_objective(self, labels: Labels) -> None:
        self.labels = labels
        if self.classifies:
            self.objective = label_objective(self, labels, self.context.build.labels_as_written, "name or unknown")
        else:
            self.objective = NumberObjective(self)

    def _encoding_rows(self, examples: Stream, targets: ColumnMaker) -> CachedMap:
        """Returns the work of encoding a split's targets and, if it has them, its features."""

        def columns(chunk: list[Example]) -> list[Arrays]:
            if not self.data_keys.features:
                return [targets(chunk)]
            return [targets(chunk) | {"features": np.array([example.input for example in chunk], np.float32)}]

        work = MapSpec(lambda: [["probe", examples.key]], columns, "Encoding {} rows")
        return CachedMap(examples, work, self.context.cache)
