"""The classification task's keys and data."""

from dataclasses import dataclass
from typing import Any

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.cells import label_of, text_of
from train_entry.data.labels import label_counts
from train_entry.data.rows import Row
from train_entry.data.tables import TableData, read_table
from train_entry.models.config import LabellingModel, MaxLength
from train_entry.tasks.base import Examples
from train_entry.tasks.transformer_spec import TransformerSpec


class ClassificationData(TableData):
    text: str = "text"
    text_pair: str | None = None
    label: str = "label"
    max_length: MaxLength | None = None


@dataclass(frozen=True, slots=True)
class Example:
    """A text or a pair of texts, with its label and the row that it was read from."""

    row: Row
    text: str
    pair: str | None
    label: str | None


class ClassificationSpec(TransformerSpec):
    """The keys, metrics and tables of text classification."""

    Model = LabellingModel
    Data = ClassificationData
    can_distill = True
    data_keys: ClassificationData

    def metrics(self) -> dict[str, Mode]:
        return {"accuracy": "max", "f1": "max"}

    def read(self, path: DataPath, labelled: bool = True) -> list[Example]:
        data_config = self.data_keys
        texts = [data_config.text, data_config.text_pair] if data_config.text_pair else [data_config.text]
        return [
            Example(
                row,
                text_of(row, data_config.text),
                text_of(row, data_config.text_pair) if data_config.text_pair else None,
                label_of(row, data_config.label) if row.is_labelled else None,
            )
            for row in read_table(path, data_config, texts, [data_config.label], labelled)
        ]

    def describe(self, examples: Examples) -> dict[str, Any]:
        return {"labels": label_counts(example.label for example in examples if example.label is not None)}

    def shown(self, example: Example) -> dict[str, Any]:
        return example.row.cells
