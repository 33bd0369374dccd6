"""The seq2seq task's keys."""

from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import Field

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath, Section
from train_entry.data.streams import Examples
from train_entry.data.tables.cells import text_of
from train_entry.data.tables.rows import ColumnName, TableData
from train_entry.models.config import MaxLength
from train_entry.storage import Location
from train_entry.tasks.language.keys import LANGUAGE_METRICS, GenerativeModel, logged_generations
from train_entry.tasks.row_examples import given_row
from train_entry.tasks.seq2seq.reading import Example, parallel_examples, single_examples
from train_entry.tasks.specs import TransformerSpec


class Seq2SeqModel(GenerativeModel):
    """An encoder-decoder model."""

    label_smoothing: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of each target that is spread over the vocabulary. The validation loss is without it."""


class ParallelFiles(Section):
    """Two files in which line n belongs to example n."""

    source: DataPath
    target: DataPath | None = None


class Seq2SeqData(TableData):
    train: DataPath | ParallelFiles  # type: ignore[assignment]
    val: DataPath | ParallelFiles | None = None  # type: ignore[assignment]
    test: DataPath | ParallelFiles | None = None  # type: ignore[assignment]
    source: ColumnName = "source"
    """The column of the input, or its language in a column `translation`."""
    target: ColumnName = "target"
    """The same for the output."""
    prefix: str = ""
    """A text to put before each source, such as "summarize: " for T5."""
    max_length: MaxLength | None = None
    """The most tokens in a source."""
    max_target_length: MaxLength | None = None
    """The most tokens in a target."""


class Seq2SeqSpec(TransformerSpec):
    """The keys, metrics and files of sequence-to-sequence training."""

    Model = Seq2SeqModel
    Data = Seq2SeqData
    takes_scorers = True
    model_keys: Seq2SeqModel
    data_keys: Seq2SeqData
    scores_generations = True

    def metrics(self) -> dict[str, Mode]:
        return LANGUAGE_METRICS

    def logged_predictions(self, examples: Examples) -> int:
        return logged_generations(self.experiment)

    def paths_read(self, path: Any) -> dict[str, Location]:
        if isinstance(path, ParallelFiles):
            return {side: each for side, each in path if each}
        return super().paths_read(path)

    def stream(self, path: DataPath | ParallelFiles, labelled: bool) -> Iterator[Example]:
        config = self.data_keys
        if isinstance(path, ParallelFiles):
            examples = parallel_examples(path.source, path.target, config.encoding, labelled)
        else:
            examples = single_examples(path, config, config.source, config.target, labelled)
        return (Example(each.row, each.source, each.target, config.prefix) for each in examples)

    def prefixed(self, example: Example) -> str:
        """Returns an example's source as the model gets it."""
        return (self.data_keys.prefix if example.prefix is None else example.prefix) + example.source

    def example_of(self, value: Any, number: int) -> Example:
        if isinstance(value, Example):
            return value
        row = given_row(value, [self.data_keys.source], number)
        return Example(row, text_of(row, self.data_keys.source), None)

    def content(self, example: Example) -> str:
        return example.source

    def size(self, example: Example) -> int:
        return len(example.source) + len(example.target or "")

    def sample(self, example: Example) -> dict[str, Any]:
        target = {} if example.target is None else {"target": example.target}
        return {"source": self.prefixed(example)} | target
