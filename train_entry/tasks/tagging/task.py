"""The tagging task's model, loss and scores."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.encoded import Arrays, Table
from train_entry.data.streams import Examples, Stream
from train_entry.data.tagged.sentences import Sentence
from train_entry.errors import listed
from train_entry.models.forward import token_logits
from train_entry.models.sources import ModelSource
from train_entry.models.text.tokens import array_to_device, concat_ranges, positions_in
from train_entry.scorers.calling import ScorerRow
from train_entry.tasks.base import Draw, Statistics
from train_entry.tasks.labels import heads
from train_entry.tasks.labels.objectives import LabelledSplit, LabelObjective
from train_entry.tasks.objective import Batch
from train_entry.tasks.specs import Splits
from train_entry.tasks.tagging import entities
from train_entry.tasks.tagging.spec import TaggingSpec, unknown_prefix_error
from train_entry.tasks.tagging.windows import Words, WordTokenizer, drops_spaces, take_words
from train_entry.tasks.transformer.task import TransformerHeadTask

T = TypeVar("T")

_MOST_TOKENS_AT_ONCE = 8192


@dataclass(frozen=True)
class TaggedBatch(Batch):
    """A batch whose inputs are `Words`, with a label for each word."""

    word_counts: np.ndarray
    """The number of words in each sentence."""
    tags: np.ndarray
    """Each word's tag, or None."""


class Tagging(TaggingSpec, TransformerHeadTask):
    """Fine-tunes a token classifier, on the true tags and perhaps on a teacher's logits.

    The head is linear, so pooling the logits of a word's tokens is pooling their states, and the model stays a stock
    one.
    """

    auto_class = transformers.AutoModelForTokenClassification
    tokenizer_defaults = {"add_prefix_space": True}
    objective: LabelObjective
    adds_spaces = False
    """Whether the task puts a space before each word, because the tokenizer does not."""

    def setup(self, splits: Splits) -> None:
        self.objective = heads.objective_for_training(self, splits.train)
        self.check_metric_fits(self.objective.labels.names)

    def head_config(self) -> dict[str, Any]:
        depth = {} if self.model_keys.layer is None else {"num_hidden_layers": self.model_keys.layer}
        return heads.labels_config(self.objective.labels) | {"word_pooling": self.model_keys.pooling} | depth

    def add_parts(self, model: Any, source: ModelSource | None) -> None:
        if getattr(model.config, "word_pooling", None) != "attention":
            return
        model.word_attention = nn.Linear(model.config.hidden_size, 1, bias=False)
        weight = model.word_attention.weight.detach().zero_()  # so that it starts as the mean
        for file in source.folder(weights=True).glob("model*.safetensors") if source else ():
            with safe_open(file, "pt") as stored:
                if "word_attention.weight" in list(stored.keys()):
                    weight.copy_(stored.get_tensor("word_attention.weight"))

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self.objective = heads.objective_of_trained(self, model.config, path)
        return model

    def after_tokenizer_loaded(self, is_trained: bool) -> None:
        # A model that has learned from words without their spaces goes on reading them so.
        settings = [self.context.build, *([self.source.build_settings()] if is_trained and self.source else [])]
        self.adds_spaces = all(each.adds_word_spaces for each in settings) and drops_spaces(self.tokenizer)

    def after_model_loaded(self, model: Any) -> None:
        self._word_tokenizer = WordTokenizer(self.tokenizer, self.max_length, self.adds_spaces)

    def tokenized(self, examples: list[Sentence]) -> Arrays:
        return self._word_tokenizer.windows([sentence.words for sentence in examples])

    def tokenizing_keys(self) -> list[Any]:
        return [*super().tokenizing_keys(), self.adds_spaces]

    def report_lengths(self, table: Table) -> None:
        if cut := table.total("cut"):
            log.warning("%d words are too long for one window of %d tokens, and are cut.", cut, self.max_length)
        if long := table.total("split"):
            log.info("%d sentences are over %d tokens, and go through in windows.", long, self.max_length)

    def encode(self, examples: Examples, training: bool) -> LabelledSplit:
        stream = self.as_stream(examples)
        data = self.objective.encode(stream)
        if self._has_entities:
            self._check_tags(stream, data.names)
        return data

    def inputs(self, table: Table, indices: np.ndarray) -> Words:
        return take_words(table, indices)

    def batch(self, data: LabelledSplit, draw: Draw) -> TaggedBatch:
        column = data.table["labels"]
        codes, word_counts = column.take(draw.indices), column.lengths[draw.indices]
        labels, teacher = torch.from_numpy(data.ids[codes]), data.teacher_logits(draw.indices)
        return TaggedBatch(self.inputs(data.table, draw.indices), labels, teacher, word_counts, data.names[codes])

    def logits(self, model: Any, inputs: Words) -> Tensor:
        pooling = getattr(model.config, "word_pooling", "first")
        device, starts, lengths = inputs.tokens.ids.device, inputs.starts, inputs.lengths
        if pooling in ("first", "last"):
            rows = starts if pooling == "first" else starts + lengths - 1
            return token_logits(model, inputs.tokens, array_to_device(rows, device), self.adaptations)[0]

        # For each token of a word: the index of that word, and the token's offset within it.
        word = array_to_device(np.repeat(np.arange(len(lengths)), lengths), device)
        offset = array_to_device(positions_in(lengths), device)
        logits, states = token_logits(
            model, inputs.tokens, array_to_device(concat_ranges(starts, lengths), device), self.adaptations
        )
        if pooling == "attention":
            scores = model.word_attention(states)[:, 0].float()
        else:
            scores = torch.zeros_like(word).float()  # equal scores give the mean
        padded_scores = scores.new_full((len(inputs.starts), int(inputs.lengths.max())), -torch.inf)
        weights = padded_scores.index_put((word, offset), scores).softmax(1)[word, offset].to(logits.device)
        pooled = torch.zeros(len(inputs.starts), logits.shape[1], device=logits.device)
        return pooled.index_add(0, word.to(logits.device), logits.float() * weights[:, None])

    def statistics(self, model: Any, output: Tensor, batch: TaggedBatch) -> Statistics:
        statistics = self.objective.statistics(output, batch)
        if self._has_entities:
            gold = [tag or "" for tag in batch.tags]
            predicted = [self.objective.labels.names[index] for index in output.argmax(-1).tolist()]
            statistics |= entities.entity_counts(_by_sentence(gold, batch), _by_sentence(predicted, batch))
        return statistics

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = {"accuracy": self.objective.scores(statistics)["accuracy"]}
        return accuracy | (entities.entity_scores(statistics) if self._has_entities else {})

    def scorer_rows(self, data: Any, examples: Examples) -> dict[int, ScorerRow]:
        return {
            index: ScorerRow(each.row, each.words, self.objective.labels_of(data, index))
            for index, each in enumerate(examples)
        }

    def predictions(self, model: Any, batch: TaggedBatch) -> list[dict[str, Any]]:
        parts = (part for part in batch.inputs.parts(_MOST_TOKENS_AT_ONCE) if len(part.starts))
        words = [word for part in parts for word in self.objective.predictions(self.logits(model, part))]
        keys = ("prediction", "probability")
        return [{key: [word[key] for word in sentence] for key in keys} for sentence in _by_sentence(words, batch)]

    def complete_prediction(self, example: Sentence, prediction: dict[str, Any]) -> dict[str, Any]:
        return entities.with_spans(example, prediction, self._has_entities)

    @functools.cached_property
    def _has_entities(self) -> bool:
        return entities.marks_entities(self.objective.labels.names)

    def _check_tags(self, examples: Stream, names: np.ndarray) -> None:
        """Reports the tags that entity scores would take for O. `names` has the split's as the model spells them."""
        tags = set(names) - {None}
        if unknown := entities.unknown_prefixes(tags | set(self.objective.labels.names)) & tags:
            pairs = zip(examples.survey.labels, names, strict=False)
            raise unknown_prefix_error(examples, {tag for tag, name in pairs if name in unknown})
        if unprefixed := sorted(tag for tag in tags - {"O"} if entities.is_outside(tag)):
            log.warning(
                "These tags have no prefix such as B-, so entity scores take them for O: %s.", listed(unprefixed)
            )


def _by_sentence(values: list[T], batch: TaggedBatch) -> Iterator[list[T]]:
    """Splits one value for each word of the batch into one list for each sentence."""
    ends = batch.word_counts.cumsum().tolist()
    return (values[start:end] for start, end in zip([0, *ends], ends, strict=False))
