"""The probe task's keys and data."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, ImportPath, KeyProblem, ModelPath, Section
from train_entry.data.cells import Numbers, label_of, text_of
from train_entry.data.label_keys import RowLabelKeys, without_unlabelled
from train_entry.data.rows import Row
from train_entry.data.tables import ColumnName, TableData, read_table
from train_entry.errors import InputError, quoted
from train_entry.models.config import MaxLength
from train_entry.tasks.base import Splits
from train_entry.tasks.given import given_row
from train_entry.tasks.labelled import LabelledSpec

_ONE_OR_MORE = BeforeValidator(
    lambda v: [v] if isinstance(v, str | int) else v, json_schema_input_type=list[str | int] | str | int
)
Columns = Annotated[list[ColumnName], Field(min_length=1), _ONE_OR_MORE]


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


class ProbeData(RowLabelKeys, TableData):
    text: ColumnName | None = None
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


@dataclass(slots=True)
class Example:
    """A text or its features, with a label or target numbers, and the row that they were read from."""

    row: Row
    input: str | list[float]
    target: str | list[float] | None


class ProbeSpec(LabelledSpec):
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
        if self.data_keys.label_names is not None and not self.classifies:
            raise KeyProblem("data.label_names", "this probe predicts numbers. Set model.criterion: cross_entropy.")
        if self.experiment.train.max_tokens:
            raise KeyProblem("train.max_tokens", "a probe trains on vectors, not tokens. Use train.batch_size.")
        super().check()

    @property
    def has_tokenizer(self) -> bool:
        return self.model_keys.language_model is not None

    def label_column(self) -> str | None:
        return self.data_keys.targets[0] if self.classifies else None

    def reading_keys(self) -> Any:
        return self.classifies

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        config = self.data_keys

        def rows() -> Iterable[Row]:
            table = read_table(path, config, self._input_columns(), config.targets, labelled)
            return without_unlabelled(table, config.targets[0], config)

        numeric_targets = config.targets if labelled and not self.classifies else []
        numbers = Numbers(config.decimal, [*(config.features or ()), *numeric_targets], rows)
        return (self._example(row, numbers) for row in rows())

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        row = given_row(value, self._input_columns(), number)
        return self._example(row, Numbers(self.data_keys.decimal, self._input_columns(), lambda: [row]))

    def gold(self, example: Example) -> list[str | None]:
        return [example.target if isinstance(example.target, str) else None]

    def content(self, example: Example) -> str | list[float]:
        return example.input

    def size(self, example: Example) -> int:
        return len(example.input)

    def sample(self, example: Example) -> dict[str, Any]:
        targets = {"targets": example.target} if isinstance(example.target, list) else {}
        return {"features" if self.data_keys.features else "text": example.input} | targets

    def check_data(self, splits: Splits) -> None:
        """Refuses a metric that divides by the variance of a target column, where that column is constant."""
        metric, targets = self.experiment.validation.metric, self.data_keys.targets
        split, examples = ("training", splits.train) if metric.startswith("train_") else ("validation", splits.val)
        for index, column in enumerate(targets):
            needs_variance = metric.removeprefix("train_") in ("r2", "pearson", f"pearson_{column}")
            if examples and needs_variance and _is_constant(example.target[index] for example in examples):
                raise InputError(
                    f"validation.metric: {metric} is undefined, because the column {quoted(column)} has the same "
                    f"value in every {split} row. Choose another metric, such as mse, or remove the column."
                )

    def shown(self, example: Example) -> dict[str, Any]:
        return example.row.cells

    def _input_columns(self) -> list[str]:
        return self.data_keys.features or [str(self.data_keys.text)]

    def _example(self, row: Row, numbers: Numbers) -> Example:
        config = self.data_keys
        given = numbers.of(row, config.features) if config.features else text_of(row, str(config.text))
        if not row.is_labelled:
            return Example(row, given, None)
        target = label_of(row, config.targets[0]) if self.classifies else numbers.of(row, config.targets)
        return Example(row, given, target)


def _is_constant(values: Iterator[float]) -> bool:
    first = next(values)
    return all(value == first for value in values)
