"""What the tasks share whose input is a text, or a pair of texts, in a table's row. This module imports no torch."""

from dataclasses import dataclass
from typing import Any

from train_entry.data.tables import ColumnName, Row, TableData, text_of
from train_entry.models.config import MaxLength
from train_entry.tasks.base import StreamingSpec
from train_entry.tasks.transformer.keys import TRANSFORMER_DEFAULTS, check_transformer_keys


class TextData(TableData):
    text: ColumnName = "text"
    text_pair: ColumnName | None = None
    max_length: MaxLength | None = None

    @property
    def text_columns(self) -> list[str]:
        return [self.text, self.text_pair] if self.text_pair else [self.text]

    def texts_of(self, row: Row) -> tuple[str, str | None]:
        return text_of(row, self.text), text_of(row, self.text_pair) if self.text_pair else None


@dataclass(slots=True)
class TextExample:
    """A text or a pair of texts, and the row that it was read from."""

    row: Row
    text: str
    pair: str | None


class TextRowsSpec(StreamingSpec):
    """The spec of a task whose examples are `TextExample`s."""

    defaults = TRANSFORMER_DEFAULTS

    def check(self) -> None:
        check_transformer_keys(self.experiment)
        super().check()

    def content(self, example: TextExample) -> list[str | None]:
        return [example.text, example.pair]

    def size(self, example: TextExample) -> int:
        return len(example.text) + len(example.pair or "")

    def sample(self, example: TextExample) -> dict[str, Any]:
        return {"text": example.text} | ({} if example.pair is None else {"text_pair": example.pair})

    def shown(self, example: TextExample) -> dict[str, Any]:
        return example.row.cells
