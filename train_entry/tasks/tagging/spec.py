"""The tagging task's keys and data."""

from typing import Any, Literal

from pydantic import NonNegativeInt

from train_entry.config.loop import Mode
from train_entry.config.section import DataPath
from train_entry.data.conll import Sentence, TaggedData, read_sentences
from train_entry.data.labels import label_counts
from train_entry.errors import InputError, quoted
from train_entry.models.config import LabellingModel, MaxLength
from train_entry.tasks.base import Examples, Splits
from train_entry.tasks.tagging.entities import marks_entities, unknown_prefixes
from train_entry.tasks.transformer_spec import TransformerSpec

_ENTITY_METRICS = ("precision", "recall", "f1")


class TaggingModel(LabellingModel):
    pooling: Literal["first", "last", "mean", "attention"] = "first"
    """How the states of a word's tokens become the word's state."""
    layer: NonNegativeInt | None = None
    """The layer that the head reads; those above it are dropped. 0 is the embeddings."""


class TaggingData(TaggedData):
    max_length: MaxLength | None = None


class TaggingSpec(TransformerSpec):
    """The keys, metrics and files of word tagging."""

    Model = TaggingModel
    Data = TaggingData
    can_distill = True
    model_keys: TaggingModel
    data_keys: TaggingData

    def metrics(self) -> dict[str, Mode]:
        return dict.fromkeys(("accuracy", *_ENTITY_METRICS), "max")

    def read(self, path: DataPath, labelled: bool = True) -> list[Sentence]:
        return read_sentences(path, self.data_keys, labelled)

    def splits(self) -> Splits:
        splits = super().splits()
        metric = self.experiment.validation.metric
        tags = {tag for sentence in splits.train for tag in sentence.tags}
        by_index = self.experiment.distill and all(map(str.isdecimal, tags))  # then the teacher names them
        if metric.removeprefix("train_") in _ENTITY_METRICS and not (marks_entities(tags) or by_index):
            raise InputError(f"validation.metric: {metric} counts entities, and the tags are not BIO. Use accuracy.")
        return splits

    def describe(self, examples: Examples) -> dict[str, Any]:
        labels = label_counts(tag for sentence in examples for tag in sentence.tags or ())
        if marks_entities(labels) and (unknown := unknown_prefixes(labels)):
            raise unknown_prefix_error(examples, unknown)
        return {"words": sum(len(sentence.words) for sentence in examples), "labels": labels}

    def shown(self, example: Sentence) -> dict[str, Any]:
        return example.row.cells


def unknown_prefix_error(sentences: Examples, unknown: set[str]) -> InputError:
    """Returns the refusal of the first sentence that has one of the `unknown` tags."""
    sentence, tag = next((each, tag) for each in sentences for tag in each.tags or () if tag in unknown)
    return InputError(
        f"{sentence.row.file}:{sentence.row.line}: this sentence has the tag {quoted(tag)}, which does not fit the "
        "other tags in any of the schemes BIO, BIOES, BILOU and BMES. Rename it, or write O outside every entity."
    )
