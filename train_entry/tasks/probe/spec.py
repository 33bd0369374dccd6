"""The probe task's keys and data."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Any, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveInt, model_validator

from train_entry.config.loop import Dtype, Mode
from train_entry.config.section import DataPath, ImportPath, KeyProblem, ModelPath, Section
from train_entry.data.labels.keys import RowLabelKeys
from train_entry.data.streams import Examples
from train_entry.data.tables.rows import ColumnName, Columns, TableData, check_are_distinct
from train_entry.models.config import LabelLoss, MaxLength
from train_entry.tasks.labels.reading import check_has_labels, check_label_keys, check_labels, label_metric_modes
from train_entry.tasks.numbers.reading import check_targets_vary, number_metric_modes
from train_entry.tasks.row_examples import RowExample, given_example, read_examples
from train_entry.tasks.specs import Splits, StreamingSpec

Pooling = Literal["mean", "cls", "last"]


class View(Section):
    """One way to embed a text: a layer of the language model, and a pooling over the tokens."""

    layer: NonNegativeInt | None = None
    pooling: Pooling = "mean"


class ProbeModel(LabelLoss):
    type: Literal["single_linear", "double_linear"] = "single_linear"
    dim_hidden: PositiveInt = 512
    """The width of the hidden layer of double_linear."""
    activation: Literal["relu", "gelu", "tanh", "sigmoid", "silu", "leaky_relu"] = "relu"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """The rate of dropout before each linear layer."""
    language_model: ModelPath | None = None
    revision: str | None = None
    dtype: Dtype | None = None
    """What the language model computes in. The default is bf16 in a bf16 run, and otherwise fp32."""
    layer: NonNegativeInt | None = None
    """The layer that gives the embeddings, by default the last. Layer 0 is the input embeddings."""
    pooling: Pooling = "mean"
    criterion: Literal["mse", "l1", "cross_entropy"] | ImportPath = "mse"
    criterion_params: dict[str, Any] = Field(default_factory=dict)
    classifies: bool = False
    """Whether your own criterion takes labels rather than numbers."""
    also_cache: list[View] = Field(default_factory=list)
    """Other embeddings to put in the cache during the same pass."""


class ProbeData(RowLabelKeys, TableData):
    shape_keys = ("text", "text_pair", "features", "targets")

    text: ColumnName | None = None
    text_pair: ColumnName | None = None
    """A second text, which is embedded by itself."""
    features: Columns | None = None
    """Numeric columns, in place of text and a language model."""
    targets: Columns
    max_length: MaxLength | None = None

    @model_validator(mode="after")
    def _has_one_kind_of_input(self) -> Self:
        self.at_most_one("text", "features")
        if self.text is None and self.features is None:
            raise KeyProblem("text", "name the text column, or numeric columns in data.features.")
        self.at_most_one("features", "text_pair")
        check_are_distinct("targets", self.targets)
        return self


class ProbeSpec(StreamingSpec):
    """The keys, metrics and tables of a probe."""

    Model = ProbeModel
    Data = ProbeData
    takes_scorers = True
    defaults = {"data": {"val_fraction": 0.2}}
    model_keys: ProbeModel
    data_keys: ProbeData

    @property
    def classifies(self) -> bool:
        """Whether the probe chooses labels. Otherwise it predicts numbers."""
        config = self.model_keys
        return (
            self.data_keys.multi_label
            or config.criterion == "cross_entropy"
            or (config.classifies and ":" in config.criterion)
        )

    def metrics(self) -> dict[str, Mode]:
        keys = self.data_keys
        return label_metric_modes(keys.multi_label) if self.classifies else number_metric_modes(keys.targets)

    def sweep_overrides(self, space: Mapping[str, Sequence[Any]]) -> dict[str, Any]:
        config = self.model_keys
        if not config.language_model:
            return {}
        layers = space.get("model.layer", [config.layer])
        poolings = space.get("model.pooling", [config.pooling])
        views = itertools.product(layers, poolings)
        return {"model.also_cache": [{"layer": layer, "pooling": pooling} for layer, pooling in views]}

    def check(self) -> None:
        if self.data_keys.text and not self.model_keys.language_model:
            raise KeyProblem("model.language_model", "name the model that embeds data.text.")
        if self.data_keys.features and self.model_keys.language_model:
            raise KeyProblem("model.language_model", "has no use beside data.features. Remove one of them.")
        if self.data_keys.features and self.model_keys.control == "random_encoder":
            raise KeyProblem("model.control", "a probe on data.features has no encoder.")
        if self.data_keys.multi_label and self.model_keys.criterion == "l1":
            raise KeyProblem("model.criterion", "labels are trained by cross-entropy. Remove the key.")
        check_label_keys(self, "data.targets")
        if self.data_keys.label_names is not None and not self.classifies:
            raise KeyProblem("data.label_names", "this probe predicts numbers. Set model.criterion: cross_entropy.")
        if self.experiment.train.max_tokens:
            raise KeyProblem("train.max_tokens", "a probe trains on vectors, not tokens. Use train.batch_size.")
        super().check()

    @property
    def has_tokenizer(self) -> bool:
        return self.model_keys.language_model is not None

    def label_columns(self) -> list[str]:
        return self.data_keys.targets if self.classifies else []

    def reading_keys(self) -> Any:
        return self.classifies

    def stream(self, path: DataPath, labelled: bool) -> Iterator[RowExample]:
        return read_examples(path, self.data_keys, self.data_keys.targets, labelled, are_labels=self.classifies)

    def example_of(self, value: Any, number: int) -> RowExample:
        return given_example(value, number, self.data_keys)

    def splits(self) -> Splits:
        splits = super().splits()
        check_labels(self, splits)
        return splits

    def check_can_be_scored(self, examples: Examples) -> None:
        check_has_labels(self, examples)

    def check_data(self, splits: Splits) -> None:
        if not self.classifies:
            check_targets_vary(self, splits)
