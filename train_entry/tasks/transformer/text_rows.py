"""The keys and examples of a task that reads a text, or a pair of texts, from each row. It imports no torch."""

from dataclasses import dataclass
from typing import Any

from train_entry.data.tables.cells import text_of
from train_entry.data.tables.rows import ColumnName, Row, TableData
from train_entry.models.config import MaxLength


class TextData(TableData):
    """The `data` keys that name a column of texts, and perhaps a second one."""

    text: ColumnName = "text"
    text_pair: ColumnName | None = None
    max_length: MaxLength | None = None

    @property
    def text_columns(self) -> list[str]:
        return [self.text, self.text_pair] if self.text_pair else [self.text]

    def texts_of(self, row: Row) -> tuple[str, str | None]:
        return text_of(row, self.text), text_of(row, self.text_pair) if self.text_pair else None

    def text_lists(self, examples: list[Any]) -> tuple[list[str], list[str] | None]:
        """Returns the first and the second texts of some `TextExample`s, as `tokenize` takes them."""
        pairs = [example.pair or "" for example in examples] if self.text_pair else None
        return [example.text for example in examples], pairs


@dataclass(slots=True)
class TextExample:
    """A text or a pair of texts, and the row that it was read from."""

    row: Row
    text: str
    pair: str | None

    @property
    def size(self) -> int:
        """The number of characters."""
        return len(self.text) + len(self.pair or "")

    def as_dict(self) -> dict[str, Any]:
        return {"text": self.text} | ({} if self.pair is None else {"text_pair": self.pair})
