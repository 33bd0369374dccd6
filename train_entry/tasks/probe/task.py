"""The probe task's model and loss."""

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.config.section import ModelPath
from train_entry.data.encoded.columns import Arrays, Column
from train_entry.data.labels import Labels, LabelSet
from train_entry.errors import InputError, quoted
from train_entry.models.text.tokenizing import tokenize
from train_entry.storage import Location
from train_entry.storage.records import Record
from train_entry.tasks.base import Draw, Examples, Splits, Statistics, Task, load_weights
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.labels.choice import AnyLabels, OneLabel
from train_entry.tasks.numbers import metrics as number_metrics
from train_entry.tasks.numbers.targets import target_means
from train_entry.tasks.probe.embedding import Embedder
from train_entry.tasks.probe.spec import Example, ProbeModel, ProbeSpec
from train_entry.tasks.transformer.controls import shuffled_examples, start_head
from train_entry.tasks.transformer.criteria import check_takes_labels, own_criterion

Batch = tuple[Tensor, Tensor]
"""The input vectors, (examples, width), and their targets."""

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
class Encoded(EncodedSplit):
    """A split as a table with the targets, and the input vectors, (examples, width)."""

    label_ids: np.ndarray
    """For each code in the column `labels`, the label's id."""
    donors: np.ndarray | None
    """With shuffled labels, the example whose targets each one gets."""
    vectors: Column | None = None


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

    labels = Labels([])
    inputs: int
    choice: OneLabel
    _first_bias: list[float] | None = None

    @functools.cached_property
    def embedder(self) -> Embedder | None:
        config = self.model_keys
        random_seed = self.experiment.seed if config.control == "random_encoder" else None
        path = config.language_model
        return Embedder(path, config, self.data_keys.max_length, self.context, random_seed) if path else None

    @functools.cached_property
    def _own_criterion(self) -> Callable[[Tensor, Tensor], Tensor] | None:
        config = self.model_keys
        return own_criterion(config.criterion, config.criterion_params) if ":" in config.criterion else None

    @property
    def _as_written(self) -> bool:
        return self.context.build.labels_as_written

    def setup(self, splits: Splits) -> None:
        if self.classifies and ":" in self.model_keys.criterion and not self.is_multi_label:
            check_takes_labels(self.model_keys.criterion, "To predict numbers, remove model.classifies.")
        if self.classifies:
            self._use_labels(Labels.of_training_data(self.training_labels(splits, self._as_written)), splits)
        elif self.model_keys.is_constant:
            self._first_bias = target_means(self.as_stream(splits.train))
        self.inputs = self.embedder.width() if self.embedder else len(self.data_keys.features or ())
        if self.data_keys.text_pair:
            self.inputs *= _PAIR_FEATURES

    def prepare_preview(self) -> None:
        assert self.embedder
        self.tokenizer, self.max_length = self.embedder.tokenizer_alone()

    def tokenized(self, examples: list[Example]) -> Arrays:
        """A pair's texts are embedded apart, so the longer one stands for its row."""
        texts = [max(each.input, key=len) if isinstance(each.input, tuple) else str(each.input) for each in examples]
        return tokenize(self.tokenizer, texts, None, self.max_length)

    def build_model(self) -> Head:
        head = Head(self.model_keys, self.inputs, len(self.labels) or len(self.data_keys.targets))
        if self._first_bias and (self.is_multi_label or self.model_keys.is_constant):
            start_head(head.output, self._first_bias, self.model_keys.is_constant)
        return head

    def hidden_size(self, model: Head) -> int:
        return model.output.in_features

    def encode(self, examples: Examples, training: bool) -> Encoded:
        stream, config = self.as_stream(examples), self.data_keys
        found = self.label_set(stream, self._as_written)
        names = self._names_of(found)
        self.labels.report_unseen(found, names, self.is_lenient)
        label_column = self.label_coder(stream)

        def columns(chunk: list[Example]) -> list[Arrays]:
            targets = (example.target or [0.0] * len(config.targets) for example in chunk)
            arrays = label_column(chunk) if self.classifies else {"targets": np.array(list(targets), np.float32)}
            if config.features:
                arrays["features"] = np.array([example.input for example in chunk], np.float32)
            return [arrays]

        encoder = MapSpec(lambda: [["probe", stream.key]], columns, "Encoding {} rows")
        label_ids = self.labels.encode([*(names[label] for label in found.written), None])
        shuffles = training and self.model_keys.control == "shuffled_labels"
        donors = shuffled_examples(len(stream), self.experiment.seed) if shuffles else None
        return Encoded(CachedMap(stream, encoder, self.context), np.array(label_ids), donors)

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        """Adds the input vectors. The ranks divide the embedding of texts."""
        table = data.encoding.run(self.context.ranks)
        vectors = self.embedder.embed(self.as_stream(examples)) if self.embedder else table["features"]
        return replace(data, vectors=vectors)

    def batch(self, data: Encoded, draw: Draw) -> Batch:
        assert data.vectors is not None
        vectors = torch.from_numpy(data.vectors.take(draw.indices))
        if self.data_keys.text_pair:
            first, second = vectors.unbind(1)
            vectors = torch.cat([first, second, (first - second).abs(), first * second], dim=1)
        table, rows = data.table, draw.indices if data.donors is None else data.donors[draw.indices]
        if not self.classifies:
            return vectors, torch.from_numpy(table["targets"].take(rows))
        ids = data.label_ids[table["labels"].take(rows)]
        return vectors, self.choice.targets(ids, table["labels"].lengths[rows], data.label_ids[-1])

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": self.choice.count(batch[1]) if self.classifies else batch[1].numel()}

    def forward(self, model: Head, batch: Batch) -> Any:
        output = model(batch[0])
        return output.detach() if self.model_keys.is_constant else output

    def losses(self, output: Tensor, batch: Batch) -> dict[str, Tensor]:
        if self.classifies:
            return {"loss": self.choice.loss_sum(output, batch[1])}
        if self._own_criterion:
            return {"loss": self._own_criterion(output, batch[1])}
        return {"loss": number_metrics.LOSSES[self.model_keys.criterion](output.float(), batch[1], reduction="sum")}

    def statistics(self, model: Head, output: Tensor, batch: Batch) -> Statistics:
        if self.classifies:
            return self.choice.statistics(output, batch[1])
        return number_metrics.number_statistics(output, batch[1])

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        if self.classifies:
            return self.choice.scores(statistics)
        return number_metrics.number_scores(statistics, self.data_keys.targets)

    def report(self, statistics: Statistics) -> dict[str, Any]:
        if not self.classifies:
            raise InputError("--report: this probe predicts numbers, so there are no labels to report on.")
        return self.choice.report(statistics)

    def predictions(self, model: Head, batch: Batch) -> list[dict[str, Any]]:
        output = model(batch[0])
        if self.classifies:
            return self.choice.predictions(output)
        return number_metrics.number_predictions(output, self.data_keys.targets)

    def save(self, model: Head, folder: Path) -> None:
        super().save(model, folder)
        shape = Shape(inputs=self.inputs, labels=self.labels.names, labels_are_declared=self.labels.are_declared)
        shape.write(Location(str(folder / _SHAPE)))

    def attachments(self) -> dict[str, Path]:
        return {f"{_LANGUAGE_MODEL}/{file.name}": file for file in (self.embedder.files() if self.embedder else [])}

    def load(self, folder: Path) -> Head:
        shape = Shape.required(Location(str(folder / _SHAPE)))
        self.inputs, self.labels = shape.inputs, Labels(shape.labels, shape.labels_are_declared)
        self.choice = self._new_choice()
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
        self.labels = earlier
        names = self._names_of(self.label_set(splits.train, self._as_written))
        if new := sorted(name for name in names.values() if name not in earlier.ids):
            raise InputError(
                f"train.init_from: that run does not know the label {quoted(new[0])} of data.train. "
                "A probe is only its head, so remove train.init_from to train a new one."
            )
        if self.classifies:
            self._use_labels(earlier, splits)
        return load_weights(self.build_model(), folder)

    def _use_labels(self, labels: Labels, splits: Splits) -> None:
        self.labels = labels
        self.choice = self._new_choice()
        counts = self.label_counts(splits.train, self._names_of(self.label_set(splits.train, self._as_written)))
        self.choice.weigh(*counts)
        self._first_bias = self.choice.first_bias(*counts)

    def _new_choice(self) -> OneLabel:
        return (AnyLabels if self.is_multi_label else OneLabel)(self.labels, self.model_keys, self._own_criterion)

    def _names_of(self, found: LabelSet) -> dict[str, str]:
        """Maps a split's labels to the probe's. If none is known, all count as errors."""
        try:
            return self.labels.matching(found, by_index=False)
        except InputError:
            return dict(found.names)
