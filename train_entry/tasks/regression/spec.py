"""The regression task's keys and data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, ImportPath
from train_entry.data.labels.keys import without_unlabelled
from train_entry.data.tables.cells import Numbers
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import Columns, Row, check_are_distinct
from train_entry.data.tables.totals import Totals
from train_entry.models.config import Controls, TransformerModel
from train_entry.tasks.base import Splits, StreamingSpec
from train_entry.tasks.given import given_row
from train_entry.tasks.numbers.reading import check_targets_vary, number_metric_modes
from train_entry.tasks.transformer.keys import TRANSFORMER_DEFAULTS, check_transformer_keys
from train_entry.tasks.transformer.text_rows import TextData, TextExample


class RegressionModel(Controls, TransformerModel):
    criterion: Literal["mse", "l1"] | ImportPath = "mse"
    criterion_params: dict[str, Any] = Field(default_factory=dict)


class RegressionData(TextData):
    targets: Columns

    @model_validator(mode="after")
    def _has_distinct_targets(self) -> Self:
        check_are_distinct("targets", self.targets)
        return self


@dataclass(slots=True)
class Example(TextExample):
    target: list[float] | None


class RegressionSpec(StreamingSpec):
    """The keys, metrics and tables of a regression on texts."""

    Model = RegressionModel
    Data = RegressionData
    defaults = TRANSFORMER_DEFAULTS
    model_keys: RegressionModel
    data_keys: RegressionData

    def metrics(self) -> dict[str, Mode]:
        return number_metric_modes(self.data_keys.targets)

    def check(self) -> None:
        self.model_keys.check_control_fits(has_labels=False)
        check_transformer_keys(self.experiment)
        super().check()

    def check_data(self, splits: Splits) -> None:
        check_targets_vary(self.experiment.validation.metric, self.data_keys.targets, splits)

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        config = self.data_keys

        def rows() -> Iterator[Row]:
            table = read_table(path, config, config.text_columns, config.targets, labelled)
            return without_unlabelled(table, config.targets[:1], config)

        numbers = Numbers(config.decimal, config.targets, rows)
        totals = Totals(config.text_columns)
        for row in rows():
            example = Example(row, *config.texts_of(row), numbers.of(row, config.targets) if row.is_labelled else None)
            if example.target:
                totals.add(row, example.target)
            yield example
        totals.end_file()

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        row = given_row(value, self.data_keys.text_columns, number)
        return Example(row, *self.data_keys.texts_of(row), None)

    def content(self, example: Example) -> list[str | None]:
        return [example.text, example.pair]

    def size(self, example: Example) -> int:
        return example.size

    def sample(self, example: Example) -> dict[str, Any]:
        return example.as_dict() | ({"targets": example.target} if example.target else {})
