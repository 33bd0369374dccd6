"""The probe task's model, loss and scores."""

import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.config.section import ModelPath
from train_entry.data.encoded import Arrays, Table
from train_entry.data.labels.label_set import Labels
from train_entry.data.streams import Examples, Stream
from train_entry.errors import InputError, quoted
from train_entry.models.text.tokenizing import tokenize
from train_entry.storage import Location
from train_entry.storage.records import Record
from train_entry.tasks.base import HeadTask, load_weights
from train_entry.tasks.encoded import ColumnMaker, EncodedSplit
from train_entry.tasks.labels.objectives import LabelObjective, label_objective, labels_in, matching_or_unknown
from train_entry.tasks.numbers.objective import NumberObjective
from train_entry.tasks.objective import check_takes_labels
from train_entry.tasks.probe.embedding import Embedder
from train_entry.tasks.probe.spec import ProbeModel, ProbeSpec
from train_entry.tasks.row_examples import RowExample
from train_entry.tasks.specs import Splits

_LANGUAGE_MODEL = "language_model"
_SHAPE = "probe.json"
_PAIR_FEATURES = 4


class Shape(Record):
    """The record beside a saved head: the width of its input, and its labels if it has any."""

    format: int = 1
    inputs: int
    labels: list[str]
    labels_are_declared: bool = False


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


class Probe(ProbeSpec, HeadTask):
    """Trains a head on fixed vectors: embeddings of texts, or numeric columns."""

    labels: Labels
    """The head's labels, of which a probe for numbers has none."""
    width: int
    """The number of values in the head's input."""
    objective: LabelObjective | NumberObjective

    @functools.cached_property
    def embedder(self) -> Embedder | None:
        return Embedder(self, self.context) if self.model_keys.language_model else None

    def setup(self, splits: Splits) -> None:
        if self.classifies and ":" in self.model_keys.criterion and not self.data_keys.multi_label:
            check_takes_labels(self.model_keys.criterion, "To predict numbers, remove model.classifies.")
        labels = Labels.of_training_data(labels_in(self, splits.train)) if self.classifies else Labels([])
        self._choose_objective(labels)
        if self.classifies or self.model_keys.is_constant:
            self.objective.fit(splits.train)
        self.width = self.embedder.width() if self.embedder else len(self.data_keys.features or ())
        if self.data_keys.text_pair:
            self.width *= _PAIR_FEATURES

    def prepare_preview(self) -> None:
        assert self.embedder
        self.tokenizer, self.max_length = self.embedder.tokenizer_alone()

    def tokenized(self, examples: list[RowExample]) -> Arrays:
        """Tokenizes for `validate --data`. A pair's texts are embedded apart, so the longer one stands for both."""
        texts = [max(example.texts, key=len) for example in examples]
        return tokenize(self.tokenizer, texts, None, self.max_length)

    def build_model(self) -> Head:
        head = Head(self.model_keys, self.width, len(self.labels) or len(self.data_keys.targets))
        if self.objective.first_bias:
            self.objective.start_head(head.output)
        return head

    def hidden_size(self, model: Head) -> int:
        return model.output.in_features

    def encoding(self, examples: Stream, more_columns: ColumnMaker) -> CachedMap:
        def columns(chunk: list[RowExample]) -> list[Arrays]:
            if not self.data_keys.features:
                return [more_columns(chunk)]
            return [more_columns(chunk) | {"features": np.array([example.features for example in chunk], np.float32)}]

        work = MapSpec(lambda: [["probe", examples.key]], columns, "Encoding {} rows")
        return CachedMap(examples, work, self.context.cache)

    def precompute(self, data: EncodedSplit, examples: Examples, training: bool) -> EncodedSplit:
        """Adds the embeddings of the texts as the split's features."""
        super().precompute(data, examples, training)
        if self.embedder:
            data.table.columns["features"] = self.embedder.embed(self.as_stream(examples))
        return data

    def inputs(self, table: Table, indices: np.ndarray) -> Tensor:
        vectors = torch.from_numpy(table["features"].take(indices))
        if not self.data_keys.text_pair:
            return vectors
        first, second = vectors.unbind(1)
        return torch.cat([first, second, (first - second).abs(), first * second], dim=1)

    def logits(self, model: Head, inputs: Tensor) -> Any:
        return model(inputs)

    def save(self, model: Head, folder: Path) -> None:
        super().save(model, folder)
        shape = Shape(inputs=self.width, labels=self.labels.names, labels_are_declared=self.labels.are_declared)
        shape.write(Location(str(folder / _SHAPE)))

    def attachments(self) -> dict[str, Path]:
        return {f"{_LANGUAGE_MODEL}/{file.name}": file for file in (self.embedder.files() if self.embedder else [])}

    def load(self, folder: Path) -> Head:
        shape = Shape.required(Location(str(folder / _SHAPE)))
        self.width = shape.inputs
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
        names = matching_or_unknown(earlier, labels_in(self, splits.train))
        if new := sorted(name for name in names.values() if name not in earlier.ids):
            raise InputError(
                f"train.init_from: that run does not know the label {quoted(new[0])} of data.train. "
                "A probe is only its head, so remove train.init_from to train a new one."
            )
        if self.classifies:
            self._choose_objective(earlier)
            self.objective.fit(splits.train)
        return load_weights(self.build_model(), folder)

    def _choose_objective(self, labels: Labels) -> None:
        self.labels = labels
        self.objective = label_objective(self, labels, "name or unknown") if self.classifies else NumberObjective(self)
