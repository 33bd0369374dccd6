"""The masked-LM task's keys and data."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, KeyProblem
from train_entry.data.documents import CorpusData, read_documents
from train_entry.data.files import data_files
from train_entry.models.config import MaxLength
from train_entry.tasks.corpus_spec import CorpusSpec
from train_entry.tasks.transformer_spec import TransformerSpec


class MaskedData(CorpusData):
    max_length: MaxLength | None = None
    mask_probability: Annotated[float, Field(gt=0, le=1)] = 0.15


class MaskedLMSpec(TransformerSpec, CorpusSpec):
    """The keys, metrics and files of masked-LM pretraining."""

    Data = MaskedData
    defaults = {**TransformerSpec.defaults, "data": {"workers": 1}}
    data_keys: MaskedData

    def metrics(self) -> dict[str, Mode]:
        return {"perplexity": "min", "accuracy": "max"}

    def check(self) -> None:
        if self.data_keys.split_column:
            raise KeyProblem("data.split_column", "this task's data has no columns. Use data.val or data.val_fraction.")
        if self.experiment.validation.examples:
            raise KeyProblem("validation.examples", "this task makes no predictions to log.")
        super().check()

    def stream(self, path: DataPath, labelled: bool) -> Iterator[str]:
        return (document for file in data_files(path) for document in read_documents(file, self.data_keys))

    def size(self, example: Any) -> int:
        return len(example)

    def sample(self, example: Any) -> dict[str, Any]:
        return {"text": example} if isinstance(example, str) else {}
