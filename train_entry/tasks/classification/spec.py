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
    row: Row
    text: str
    pair: str | None
    label: str | None


class ClassificationSpec(TransformerSpec):
    Model = LabellingModel
    Data = ClassificationData
    can_distill = True
    data_keys: ClassificationData

    def metrics(self) -> dict[str, Mode]:
        return {"accuracy": "max", "f1": "max"}

    def read(self, path: DataPath, labelled: bool = True) -> list[Example]:
        keys = self.data_keys
        texts = [keys.text, keys.text_pair] if keys.text_pair else [keys.text]
        return [
            Example(
                row,
                text_of(row, keys.text),
                text_of(row, keys.text_pair) if keys.text_pair else None,
                label_of(row, keys.label) if row.is_labelled else None,
            )
            for row in read_table(path, keys, texts, [keys.label], labelled)
        ]

    def describe(self, examples: Examples) -> dict[str, Any]:
        return {"labels": label_counts(example.label for example in examples if example.label is not None)}

    def shown(self, example: Example) -> dict[str, Any]:
        return example.row.cells
