"""The probe task's keys and data."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, ImportPath, KeyProblem, ModelPath, Section
from train_entry.data.cells import label_of, numbers_of, text_of
from train_entry.data.labels import label_counts
from train_entry.data.rows import Row
from train_entry.data.tables import TableData, read_table
from train_entry.errors import InputError, quoted
from train_entry.models.config import MaxLength
from train_entry.tasks.base import Examples, Splits, TaskSpec

_ONE_OR_MORE = BeforeValidator(lambda v: [v] if isinstance(v, str) else v, json_schema_input_type=list[str] | str)
Columns = Annotated[list[str], Field(min_length=1), _ONE_OR_MORE]


Pooling = Literal["mean", "cls", "last"]


class View(Section):
    """One way to embed a text: a layer of the language model, and a pooling over the tokens."""

    layer: NonNegativeInt | None = None
    pooling: Pooling = "mean"


class ProbeModel(Section):
    type: Literal["single_linear", "double_linear"] = "single_linear"
    dim_hidden: PositiveInt = 512
    """The width of the hidden layer of double_linear."""
    activation: Literal["relu", "gelu", "tanh", "sigmoid", "silu", "leaky_relu"] = "relu"
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0
    """The rate of dropout before each linear layer."""
    language_model: ModelPath | None = None
    revision: str | None = None
    layer: NonNegativeInt | None = None
    """The layer that gives the embeddings, by default the last. Layer 0 is the input embeddings."""
    pooling: Pooling = "mean"
    criterion: Literal["mse", "l1", "cross_entropy"] | ImportPath = "mse"
    criterion_params: dict[str, Any] = Field(default_factory=dict)
    classifies: bool = False
    """Whether your own criterion takes labels rather than numbers."""
    also_cache: list[View] = Field(default_factory=list)
    """Other embeddings to put in the cache during the same pass."""


class ProbeData(TableData):
    text: str | None = None
    features: Columns | None = None
    """Numeric columns, in place of text and a language model."""
    targets: Columns
    max_length: MaxLength | None = None

    @model_validator(mode="after")
    def _has_one_kind_of_input(self) -> Self:
        self.at_most_one("text", "features")
        if self.text is None and self.features is None:
            raise KeyProblem("text", "name the text column, or numeric columns in data.features.")
        if len(set(self.targets)) < len(self.targets):
            raise KeyProblem("targets", "a column is named twice. Keep one.")
        return self


@dataclass(frozen=True, slots=True)
class Example:
    """A text or its features, with a label or target numbers, and the row that they were read from."""

    row: Row
    input: str | list[float]
    target: str | list[float] | None


class ProbeSpec(TaskSpec):
    """The keys, metrics and tables of a probe."""

    Model = ProbeModel
    Data = ProbeData
    defaults = {"data": {"val_fraction": 0.2}}
    model_keys: ProbeModel
    data_keys: ProbeData

    @property
    def classifies(self) -> bool:
        """Whether the probe chooses a label. Otherwise it predicts numbers."""
        config = self.model_keys
        return config.criterion == "cross_entropy" or (config.classifies and ":" in config.criterion)

    def metrics(self) -> dict[str, Mode]:
        if self.classifies:
            return {"accuracy": "max", "f1": "max"}
        maximized = ["r2", "pearson", *(f"pearson_{column}" for column in self.data_keys.targets)]
        return {"mse": "min", **dict.fromkeys(maximized, "max")}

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
        if self.classifies and len(self.data_keys.targets) > 1:
            raise KeyProblem("data.targets", "cross_entropy takes one column of labels.")
        if self.experiment.train.max_tokens:
            raise KeyProblem("train.max_tokens", "a probe trains on vectors, not tokens. Use train.batch_size.")
        super().check()

    def read(self, path: DataPath, labelled: bool = True) -> list[Example]:
        config = self.data_keys
        rows = read_table(path, config, config.features or [str(config.text)], config.targets, labelled)
        numeric = [] if self.classifies or not labelled else config.targets
        inputs: list[Any] = (
            numbers_of(rows, config.features, config.decimal, numeric)
            if config.features
            else [text_of(row, str(config.text)) for row in rows]
        )
        labelled_rows = [row for row in rows if row.is_labelled]
        targets: Iterator[Any] = iter(
            [label_of(row, config.targets[0]) for row in labelled_rows]
            if self.classifies
            else numbers_of(labelled_rows, config.targets, config.decimal, config.features or ())
        )
        return [
            Example(row, each, next(targets) if row.is_labelled else None)
            for row, each in zip(rows, inputs, strict=True)
        ]

    def check_data(self, splits: Splits) -> None:
        """Refuses a metric that divides by the variance of a target column, where that column is constant."""
        metric, targets = self.experiment.validation.metric, self.data_keys.targets
        split, examples = ("training", splits.train) if metric.startswith("train_") else ("validation", splits.val)
        for index, column in enumerate(targets):
            needs_variance = metric.removeprefix("train_") in ("r2", "pearson", f"pearson_{column}")
            if examples and needs_variance and len({example.target[index] for example in examples}) == 1:
                raise InputError(
                    f"validation.metric: {metric} is undefined, because the column {quoted(column)} has the same "
                    f"value in every {split} row. Choose another metric, such as mse, or remove the column."
                )

    def describe(self, examples: Examples) -> dict[str, Any]:
        labels = (example.target for example in examples if example.target is not None)
        return {"labels": label_counts(labels)} if self.classifies else {}

    def shown(self, example: Example) -> dict[str, Any]:
        return example.row.cells
