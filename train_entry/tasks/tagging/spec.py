"""The tagging task's keys and data."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal

from pydantic import NonNegativeInt

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.labels.keys import LabelKeys
from train_entry.data.streams import Examples
from train_entry.data.tables.rows import Row
from train_entry.data.tagged.plain_texts import sentence_of_text
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import Sentence, TaggedData
from train_entry.errors import InputError, quoted
from train_entry.models.config import LabellingModel, MaxLength
from train_entry.tasks.labels.reading import check_label_keys, check_labels, label_set
from train_entry.tasks.row_examples import given_row
from train_entry.tasks.specs import Splits, TransformerSpec
from train_entry.tasks.tagging.entities import ENTITY_METRICS, marks_entities, unknown_prefixes


class TaggingModel(LabellingModel):
    pooling: Literal["first", "last", "mean", "attention"] = "first"
    """How the states of a word's tokens become the word's state."""
    layer: NonNegativeInt | None = None
    """The layer that the head reads; those above it are dropped. 0 is the embeddings."""


class TaggingData(LabelKeys, TaggedData):
    max_length: MaxLength | None = None


class TaggingSpec(TransformerSpec):
    """The keys, metrics and files of word tagging."""

    Model = TaggingModel
    Data = TaggingData
    can_distill = True
    takes_scorers = True
    model_keys: TaggingModel
    data_keys: TaggingData

    def metrics(self) -> dict[str, Mode]:
        return dict.fromkeys(("accuracy", *ENTITY_METRICS), "max")

    def check(self) -> None:
        check_label_keys(self, "data.tags")
        super().check()

    def label_columns(self) -> list[str]:
        return [self.data_keys.tags]

    def stream(self, path: DataPath, labelled: bool) -> Iterable[Sentence]:
        return read_sentences(path, self.data_keys, labelled)

    def example_of(self, value: Any, number: int) -> Sentence:
        if isinstance(value, Sentence):
            return value
        if isinstance(value, str):
            return sentence_of_text(given_row(value, ["text"], number), value, self.data_keys)
        if not (isinstance(value, list | tuple) and all(isinstance(word, str) for word in value)):
            raise InputError(f"Item {number} of the list is {quoted(value)}, and must be a text or a list of words.")
        return Sentence(Row("the list", number, {"tokens": list(value)}, {}), list(value), None)

    def gold(self, example: Sentence) -> Sequence[str | None]:
        return example.tags or [None] * len(example.words)

    def relabelled(self, example: Sentence, names: Mapping[str, str]) -> Sentence:
        return replace(example, tags=example.tags and [names[tag] for tag in example.tags])

    def content(self, example: Sentence) -> list[str]:
        return example.words

    def size(self, example: Sentence) -> int:
        return 6 * len(example.words)

    def sample(self, example: Sentence) -> dict[str, Any]:
        return {"words": example.words}

    def splits(self) -> Splits:
        splits = super().splits()
        check_labels(self, splits)
        tags = label_set(self, splits.train).counts
        if not (self.experiment.distill and all(map(str.isdecimal, tags))):  # numbers get their names from the teacher
            self.check_metric_fits(tags)
        if marks_entities(tags) and (taken := self.data_keys.named_sources.keys() & {tag[2:] for tag in tags}):
            name = min(taken)
            raise InputError(f"data.sources.{name}: f1/{name} is the score of that type of entity. Rename the source.")
        return splits

    def check_metric_fits(self, tags: Collection[str]) -> None:
        """Refuses a `validation.metric` that counts entities, if these tags mark none."""
        metric, are_numbers = self.experiment.metric_and_source[0], all(map(str.isdecimal, tags))
        if metric.removeprefix("train_") in ENTITY_METRICS and not marks_entities(tags):
            advice = "Name them in data.label_names, or use accuracy." if are_numbers else "Use accuracy."
            raise InputError(f"validation.metric: {metric} counts entities, and the tags are not BIO. {advice}")

    def describe(self, examples: Examples) -> dict[str, Any]:
        stream = self.as_stream(examples)
        tags = label_set(self, stream)
        if marks_entities(tags.counts) and (unknown := unknown_prefixes(tags.counts)):
            raise unknown_prefix_error(examples, {tag for tag, name in tags.names.items() if name in unknown})
        return {"words": sum(tags.written.values()) + stream.survey.unlabelled}


def unknown_prefix_error(sentences: Examples, unknown: set[str]) -> InputError:
    """Returns the refusal of the first sentence that has one of the `unknown` tags."""
    sentence, tag = next((each, tag) for each in sentences for tag in each.tags or () if tag in unknown)
    return InputError(
        f"{sentence.row.file}:{sentence.row.line}: this sentence has the tag {quoted(tag)}, which does not fit the "
        "other tags in any of the schemes BIO, BIOES, BILOU and BMES. Rename it, or write O outside every entity."
    )
