"""The classification task's keys and data."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.cells import label_of, text_of
from train_entry.data.label_keys import RowLabelKeys, without_unlabelled
from train_entry.data.rows import Row
from train_entry.data.tables import ColumnName, TableData, read_table
from train_entry.models.config import LabellingModel, MaxLength
from train_entry.tasks.given import given_row
from train_entry.tasks.labelled import LabelledSpec
from train_entry.tasks.transformer_spec import TransformerSpec


class ClassificationData(RowLabelKeys, TableData):
    text: ColumnName = "text"
    text_pair: ColumnName | None = None
    label: ColumnName = "label"
    max_length: MaxLength | None = None


@dataclass(slots=True)
class Example:
    """A text or a pair of texts, with its label and the row that it was read from."""

    row: Row
    text: str
    pair: str | None
    label: str | None


class ClassificationSpec(TransformerSpec, LabelledSpec):
    """The keys, metrics and tables of text classification."""

    Model = LabellingModel
    Data = ClassificationData
    can_distill = True
    data_keys: ClassificationData

    def metrics(self) -> dict[str, Mode]:
        return {"accuracy": "max", "f1": "max"}

    def label_column(self) -> str:
        return self.data_keys.label

    def stream(self, path: DataPath, labelled: bool) -> Iterator[Example]:
        config = self.data_keys
        rows = read_table(path, config, self._text_columns(), [config.label], labelled)
        return map(self._example, without_unlabelled(rows, config.label, config))

    def example_of(self, value: Any, number: int) -> Example:
        return value if isinstance(value, Example) else self._example(given_row(value, self._text_columns(), number))

    def gold(self, example: Example) -> list[str | None]:
        return [example.label]

    def content(self, example: Example) -> list[str | None]:
        return [example.text, example.pair]

    def size(self, example: Example) -> int:
        return len(example.text) + len(example.pair or "")

    def sample(self, example: Example) -> dict[str, Any]:
        return {"text": example.text} | ({} if example.pair is None else {"text_pair": example.pair})

    def shown(self, example: Example) -> dict[str, Any]:
        return example.row.cells

    def _text_columns(self) -> list[str]:
        config = self.data_keys
        return [config.text, config.text_pair] if config.text_pair else [config.text]

    def _example(self, row: Row) -> Example:
        config = self.data_keys
        pair = text_of(row, config.text_pair) if config.text_pair else None
        return Example(row, text_of(row, config.text), pair, label_of(row, config.label) if row.is_labelled else None)
