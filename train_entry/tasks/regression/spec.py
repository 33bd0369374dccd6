"""The regression task's keys and data."""

from collections.abc import Iterator
from typing import Any, Literal, Self

from pydantic import Field, model_validator

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, ImportPath
from train_entry.data.tables.rows import Columns, check_are_distinct
from train_entry.models.config import Controls, TransformerModel
from train_entry.tasks.numbers.reading import check_targets_vary, number_metric_modes
from train_entry.tasks.row_examples import RowExample, TextData, given_example, read_examples
from train_entry.tasks.specs import Splits, TransformerSpec


class RegressionModel(Controls, TransformerModel):
    criterion: Literal["mse", "l1"] | ImportPath = "mse"
    criterion_params: dict[str, Any] = Field(default_factory=dict)


class RegressionData(TextData):
    shape_keys = ("text_pair", "targets")

    targets: Columns

    @model_validator(mode="after")
    def _has_distinct_targets(self) -> Self:
        check_are_distinct("targets", self.targets)
        return self


class RegressionSpec(TransformerSpec):
    """The keys, metrics and tables of a regression on texts."""

    Model = RegressionModel
    Data = RegressionData
    takes_scorers = True
    model_keys: RegressionModel
    data_keys: RegressionData

    def metrics(self) -> dict[str, Mode]:
        return number_metric_modes(self.data_keys.targets)

    def check(self) -> None:
        self.model_keys.check_control_fits(has_labels=False)
        super().check()

    def check_data(self, splits: Splits) -> None:
        check_targets_vary(self, splits)

    def stream(self, path: DataPath, labelled: bool) -> Iterator[RowExample]:
        return read_examples(path, self.data_keys, self.data_keys.targets, labelled, are_labels=False)

    def example_of(self, value: Any, number: int) -> RowExample:
        return given_example(value, number, self.data_keys)
