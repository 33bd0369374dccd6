"""The masked-LM task's keys and data."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import Field

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, KeyProblem
from train_entry.data.files import data_files
from train_entry.data.language.documents import CorpusData, numbered_documents, read_documents, read_text_rows
from train_entry.data.tables.cells import text_of
from train_entry.data.tables.rows import Row
from train_entry.models.config import MaxLength, TransformerModel
from train_entry.tasks.row_examples import given_row
from train_entry.tasks.specs import CorpusSpec


class MaskedData(CorpusData):
    max_length: MaxLength | None = None
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15


class TextInRow(str):
    """A text whose masks are to be filled, with the other cells of its row."""

    cells: dict[str, Any]

    @classmethod
    def of(cls, text: str, cells: dict[str, Any]) -> Self:
        found = cls(text)
        found.cells = cells
        return found


class MaskedLMSpec(CorpusSpec):
    """The keys, metrics and files of masked-LM pretraining."""

    Model = TransformerModel
    Data = MaskedData
    defaults = {**CorpusSpec.defaults, "data": {"workers": 1}}
    data_keys: MaskedData

    def metrics(self) -> dict[str, Mode]:
        return {"perplexity": "min", "accuracy": "max"}

    def check(self) -> None:
        if self.data_keys.split_column:
            raise KeyProblem("data.split_column", "this task's data has no columns. Use data.val or data.val_fraction.")
        if self.experiment.validation.examples:
            raise KeyProblem("validation.examples", "this task logs no predictions. `podtrain predict` fills masks.")
        super().check()

    def stream(self, path: DataPath, labelled: bool) -> Iterator[str]:
        files, config = data_files(path), self.data_keys
        if labelled:
            return (document for file in files for document in read_documents(file, config))
        return (TextInRow.of(text, row.cells) for file in files for row, text in read_text_rows(file, config))

    def stream_rows(self, path: DataPath, labelled: bool) -> Iterator[tuple[Row, str]]:
        for file in data_files(path):
            if labelled:
                documents = numbered_documents(file, self.data_keys)
                yield from ((Row(str(file), line, {}, {}), text) for line, text in documents)
            else:
                yield from read_text_rows(file, self.data_keys)

    def example_of(self, value: Any, number: int) -> str:
        text_of(given_row(value, ["text"], number), "text")  # refuses what is no text
        return str(value)

    def shown(self, example: Any) -> dict[str, Any]:
        return example.cells if isinstance(example, TextInRow) else self.sample(example)

    def size(self, example: Any) -> int:
        return len(example)

    def sample(self, example: Any) -> dict[str, Any]:
        return {"text": example} if isinstance(example, str) else {}
