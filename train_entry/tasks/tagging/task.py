"""The tagging task's model."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar

import numpy as np
import torch
import transformers
from safetensors import safe_open
from torch import Tensor, nn

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.encoded.columns import Arrays, Table
from train_entry.data.streams import Stream
from train_entry.data.tagged import Sentence
from train_entry.errors import listed
from train_entry.models.forward import token_logits
from train_entry.models.sources import ModelSource, source_of
from train_entry.models.text.tokens import array_to_device, concat_ranges
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.tasks.base import Examples, Splits, Statistics
from train_entry.tasks.labels.labelling import Batch, Encoded, LabellingTask
from train_entry.tasks.tagging.entities import (
    entity_counts,
    entity_scores,
    is_outside,
    marks_entities,
    unknown_prefixes,
)
from train_entry.tasks.tagging.spans import with_spans
from train_entry.tasks.tagging.spec import TaggingSpec, unknown_prefix_error
from train_entry.tasks.tagging.windows import Words, WordTokenizer, drops_spaces, take_words

T = TypeVar("T")

_MOST_TOKENS_AT_ONCE = 8192
_marks_entities = functools.cache(marks_entities)


class Tagging(TaggingSpec, LabellingTask):
    """Fine-tunes a token classifier. Each word is one unit.

    The head is linear, so pooling the logits of a word's tokens is pooling their states, and the model stays a stock
    one.
    """

    auto_class = transformers.AutoModelForTokenClassification
    tokenizer_defaults = {"add_prefix_space": True}
    adds_spaces = False
    """Whether the task puts a space before each word, because the tokenizer does not."""

    def tokenized(self, examples: list[Sentence]) -> Arrays:
        return self._word_tokenizer.windows([sentence.words for sentence in examples])

    def tokenizing_keys(self) -> list[Any]:
        return [*super().tokenizing_keys(), self.adds_spaces]

    def report_lengths(self, table: Table) -> None:
        if cut := table.total("cut"):
            log.warning("%d words are too long for one window of %d tokens, and are cut.", cut, self.max_length)
        if long := table.total("split"):
            log.info("%d sentences are over %d tokens, and go through in windows.", long, self.max_length)

    def inputs(self, table: Table, indices: np.ndarray) -> Words:
        return take_words(table, indices)

    def prepare_preview(self) -> None:
        super().prepare_preview()
        self._choose_spacing(learned_without=False)

    def setup(self, splits: Splits) -> None:
        super().setup(splits)
        self.check_metric_fits(self.labels.names)

    def build_model(self) -> Any:
        model = super().build_model()
        self._choose_spacing(learned_without=not self.context.build.adds_word_spaces)
        path, revisions = self.model_keys.pretrained, self.context.revisions
        source = self.origin or (path and source_of(path, revisions))
        if self.adds_spaces and source and not source.build_settings().adds_word_spaces:
            log.info(
                "Notice: words keep their leading space here. If %s is a tagger, podtrain %s trained it without that.",
                self.experiment.train.init_from or path,
                FIRST_RELEASE,
            )
        return model

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        self._choose_spacing(self._learned_without_spaces(source_of(path, self.context.revisions)))
        return model

    def encode(self, examples: Examples, training: bool) -> Encoded:
        examples = self.as_stream(examples)
        data = super().encode(examples, training)
        if marks_entities(self.labels.names):
            self._check_tags(examples, data.gold, training)
        return data

    def head_config(self) -> dict[str, Any]:
        depth = {} if self.model_keys.layer is None else {"num_hidden_layers": self.model_keys.layer}
        return super().head_config() | {"word_pooling": self.model_keys.pooling} | depth

    def add_parts(self, model: Any, source: ModelSource | None) -> None:
        if getattr(model.config, "word_pooling", None) != "attention":
            return
        model.word_attention = nn.Linear(model.config.hidden_size, 1, bias=False)
        weight = model.word_attention.weight.detach().zero_()  # so that it starts as the mean
        for file in source.folder(weights=True).glob("model*.safetensors") if source else ():
            with safe_open(file, "pt") as stored:
                if "word_attention.weight" in list(stored.keys()):
                    weight.copy_(stored.get_tensor("word_attention.weight"))

    def logits(self, model: Any, inputs: Words) -> Tensor:
        pooling = getattr(model.config, "word_pooling", "first")
        device, starts, lengths = inputs.tokens.ids.device, inputs.starts, inputs.lengths
        if pooling in ("first", "last"):
            rows = starts if pooling == "first" else starts + lengths - 1
            return token_logits(model, inputs.tokens, array_to_device(rows, device), self.adaptations)[0]

        # For each token of a word: the index of that word, and the token's offset within it.
        word = array_to_device(np.repeat(np.arange(len(lengths)), lengths), device)
        offset = array_to_device(concat_ranges(np.zeros_like(lengths), lengths), device)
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

    def statistics(self, model: Any, output: Tensor, batch: Batch) -> Statistics:
        predicted = [self.labels.names[index] for index in output.argmax(-1).tolist()]
        gold = [tag or "" for tag in batch.gold]
        correct = sum(tag == choice for tag, choice in zip(gold, predicted, strict=True))
        statistics: Statistics = {"words": len(gold), "correct": correct}
        statistics |= self.choice.statistics(output, batch.labels)
        if marks_entities(self.labels.names):
            statistics.update(entity_counts(_by_sentence(gold, batch), _by_sentence(predicted, batch)))
        return statistics

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = {"accuracy": statistics["correct"] / statistics["words"]}
        return accuracy | (entity_scores(statistics) if marks_entities(self.labels.names) else {})

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        parts = (part for part in batch.inputs.parts(_MOST_TOKENS_AT_ONCE) if len(part.starts))
        words = [word for part in parts for word in self.choice.predictions(self.logits(model, part))]
        keys = ("prediction", "probability")
        return [{key: [word[key] for word in sentence] for key in keys} for sentence in _by_sentence(words, batch)]

    def complete_prediction(self, example: Sentence, prediction: dict[str, Any]) -> dict[str, Any]:
        return with_spans(example, prediction, _marks_entities(tuple(self.labels.names)))

    def _learned_without_spaces(self, source: ModelSource) -> bool:
        return not (self.context.build.adds_word_spaces and source.build_settings().adds_word_spaces)

    def _choose_spacing(self, learned_without: bool) -> None:
        """Gives words their leading spaces, unless the model has learned from words without them."""
        are_dropped = drops_spaces(self.tokenizer)
        self.adds_spaces = are_dropped and not learned_without
        self._word_tokenizer = WordTokenizer(self.tokenizer, self.max_length, self.adds_spaces)
        if are_dropped and learned_without:
            log.info(
                "Notice: podtrain %s gave this tokenizer words without their leading space, and this run or model "
                "keeps to that. A new run reads them as in running text.",
                FIRST_RELEASE,
            )

    def _check_tags(self, examples: Stream, gold: np.ndarray, training: bool) -> None:
        """Reports the tags that entity scores would take for O. `gold` has them as the model spells them."""
        tags = set(gold) - {None}
        unknown = unknown_prefixes(tags | set(self.labels.names)) & tags
        if unknown and not self.as_first_release:
            pairs = zip(examples.survey.labels, gold, strict=False)
            raise unknown_prefix_error(examples, {tag for tag, name in pairs if name in unknown})
        if unprefixed := sorted(tag for tag in tags - {"O"} if is_outside(tag)):
            log.warning(
                "These tags have no prefix such as B-, so entity scores take them for O: %s.", listed(unprefixed)
            )
        misread = {tag for tag in {*tags, *self.labels.names} if tag.startswith("M-")} | (unknown - set(unprefixed))
        if misread and self.as_first_release and not training:
            log.info(
                "Notice: podtrain %s scored %s as O. Entity scores are now right, but the stored ones, and with "
                "them the best model so far, are by the old count. Train again with --overwrite to choose it anew.",
                FIRST_RELEASE,
                listed(sorted(misread)),
            )


def _by_sentence(values: list[T], batch: Batch) -> Iterator[list[T]]:
    """Splits one value for each word of the batch into one list for each sentence."""
    ends = batch.unit_counts.cumsum().tolist()
    return (values[start:end] for start, end in zip([0, *ends], ends, strict=False))
