"""The seq2seq task's model."""

import itertools
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from train_entry.console import log
from train_entry.data.encoded import Arrays, Notes, Table, counted, text_column
from train_entry.data.streams import Examples
from train_entry.errors import InputError, listed, quoted
from train_entry.models.config import DEFAULT_MAX_LENGTH
from train_entry.models.generation.keys import check_token_ids
from train_entry.models.generation.settings import decoder_positions
from train_entry.models.language.balancing import asks_for_balancing, configured_balancing
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.sources import ModelSource
from train_entry.models.text.tokenizing import tokenize
from train_entry.models.text.tokens import id_column, take_tokens
from train_entry.scorers.calling import ScorerRow
from train_entry.tasks.base import Draw, Statistics
from train_entry.tasks.chats.responses import CHANGED_BY_TOKENIZER
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.language.generation import Prompts, TextGenerator
from train_entry.tasks.language.metrics import language_scores, target_statistics
from train_entry.tasks.language.model_kinds import check_kind_of_model
from train_entry.tasks.language.splits import TextBatch, report_notes
from train_entry.tasks.language.untrained_targets import untrained_targets
from train_entry.tasks.seq2seq.reading import Example
from train_entry.tasks.seq2seq.spec import Seq2SeqSpec
from train_entry.tasks.seq2seq.targets import TargetTokenizer
from train_entry.tasks.specs import Splits
from train_entry.tasks.transformer.task import TransformerTask

_COLUMN_OF_SIDE = {"source": "ids", "target": "target_ids"}
_MOST_UNKNOWN = 0.01
_EXAMPLES_TO_SEARCH = 1000


class Seq2Seq(Seq2SeqSpec, TransformerTask):
    """Trains an encoder-decoder to write each source's target."""

    auto_class = transformers.AutoModelForSeq2SeqLM
    writes_text = True
    target_tokenizer: TargetTokenizer
    max_target_length: int
    _train_examples: Examples = ()

    def setup(self, splits: Splits) -> None:
        self._train_examples = splits.train

    def after_tokenizer_loaded(self, is_trained: bool) -> None:
        check_kind_of_model(self.model_keys, self.source, needs_encoder=True)

    def after_model_loaded(self, model: Any) -> None:
        check_token_ids(self.model_keys.generation_keys, self.vocabulary_size)
        requested, positions = self.data_keys.max_target_length, decoder_positions(model.config)
        if requested and positions and requested > positions:
            raise InputError(
                f"data.max_target_length: {requested} is more than the model's {positions} positions. Lower it."
            )
        self.max_target_length = requested or positions or DEFAULT_MAX_LENGTH
        self.target_tokenizer = TargetTokenizer(self.tokenizer)
        self.target_tokenizer.set_start_tokens(model)
        if languages := self.target_tokenizer.languages:
            log.info("The sources are in %s, and the targets in %s (model.tokenizer_params).", *languages)

    def build_model(self) -> Any:
        model = super().build_model()
        if asks_for_balancing(model) and self.context.build.adds_balancing_loss:
            configured_balancing(model)  # refuses the formulas of the encoder-decoders
        return model

    def add_parts(self, model: Any, source: ModelSource | None) -> None:
        # Loading makes Marian's fixed position tables trainable, and saving would drop what they had learnt.
        for name, parameter in model.named_parameters():
            if name in (getattr(model, "_keys_to_ignore_on_save", None) or ()):
                parameter.requires_grad_(False)
        # A new model's default start token is none, or an id in another vocabulary.
        hf_config = model.config
        if source is None and "decoder_start_token_id" not in self.model_keys.config:
            start = getattr(hf_config, "decoder_start_token_id", None)
            if start is None or start != hf_config.eos_token_id:
                hf_config.decoder_start_token_id = hf_config.pad_token_id

    def untrained_tokens(self, model: Any) -> list[int]:
        return untrained_targets(self, model, self._train_examples, self.target_tokenizer.parser.stop_ids)

    def tokenizing_keys(self) -> list[Any]:
        return [*super().tokenizing_keys(), self.max_target_length, self.target_tokenizer.languages]

    def tokenized(self, examples: list[Example]) -> Arrays:
        """Returns the columns `ids` of the sources, `target_ids`, `target_counts` and `references`."""
        unknown = self.tokenizer.unk_token_id
        arrays = tokenize(self.tokenizer, list(map(self.prefixed, examples)), None, self.max_length)
        texts = [example.target for example in examples if example.target is not None]
        ids, cut = self.target_tokenizer.encode(texts, self.max_target_length)
        remaining = iter(ids)
        each_ids = [[] if example.target is None else next(remaining) for example in examples]
        arrays |= self._notes_on_targets(examples, each_ids)
        arrays |= id_column("target_ids", each_ids) | {"target_counts": np.array(list(map(len, each_ids)), np.int32)}
        arrays |= text_column("references", [example.target or "" for example in examples])
        # GPT-2's tokenizer, which knows every byte, has its end token for <unk>.
        has_unknown = unknown not in (None, *self.target_tokenizer.parser.stop_ids)
        for side, column in _COLUMN_OF_SIDE.items():
            count = np.count_nonzero(arrays[column] == unknown) if has_unknown else 0
            arrays |= counted(f"unknown_in_{side}", int(count))
        return arrays | counted("cut_targets", cut)

    def report_lengths(self, table: Table) -> None:
        for count, what, limit, key in (
            (table.total("cut"), "sources", self.max_length, "data.max_length"),
            (table.total("cut_targets"), "targets", self.max_target_length, "data.max_target_length"),
        ):
            if count:
                total = f"{len(table):,}"
                log.warning("%s of %s %s are over %d tokens (%s), and are cut.", f"{count:,}", total, what, limit, key)
        report_notes(table, len(table))

    def encode(self, examples: Examples, training: bool) -> EncodedSplit:
        return EncodedSplit(self.encoding(self.as_stream(examples)))

    def precompute(self, data: EncodedSplit, examples: Examples, training: bool) -> EncodedSplit:
        table = data.encoding.run(self.context.ranks)
        for side, column in _COLUMN_OF_SIDE.items():
            unknown, total = table.total(f"unknown_in_{side}"), int(table[column].lengths.sum())
            if unknown > _MOST_UNKNOWN * total:
                self._warn_of_unknown_tokens(side, unknown / total, examples)
        return data

    def lengths(self, data: EncodedSplit) -> np.ndarray:
        return data.table["ids"].lengths + data.table["target_ids"].lengths

    def batch(self, data: EncodedSplit, draw: Draw) -> TextBatch:
        table, indices = data.table, draw.indices
        sources, targets = take_tokens(table, indices), take_tokens(table, indices, "target_ids")
        prompts = None
        if draw.epoch is None:
            prompts = Prompts(sources, indices, [text or None for text in table["references"].texts(indices)])
        return TextBatch(targets, np.ones(len(targets.ids), bool), prompts, sources)

    def counts(self, batch: TextBatch) -> dict[str, int]:
        return {"loss": len(batch.tokens.ids)}

    def forward(self, model: Any, batch: TextBatch) -> Logprobs:
        smoothing = self.model_keys.label_smoothing if model.training else 0.0
        sources, targets, is_target = batch.sources, batch.tokens, batch.is_target
        return token_logprobs(
            model, targets, is_target, self.adaptations, sources=sources, weights=1.0, label_smoothing=smoothing
        )

    def losses(self, output: Logprobs, batch: TextBatch) -> dict[str, torch.Tensor]:
        return {"loss": -output.total}

    def statistics(self, model: Any, output: Logprobs, batch: TextBatch) -> Statistics:
        statistics = target_statistics(batch.tokens.lengths, int(output.correct))
        return statistics | self._generator(model).statistics(batch.prompts)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return language_scores(statistics, losses["loss"])

    def scorer_rows(self, data: EncodedSplit, examples: Examples) -> dict[int, ScorerRow]:
        answered = ((index, each) for index, each in enumerate(examples) if each.target)
        return {index: ScorerRow(each.row, each.source, each.target) for index, each in answered}

    def predictions(self, model: Any, batch: TextBatch) -> list[dict[str, Any]]:
        assert batch.prompts
        return self._generator(model).predictions(batch.prompts)

    def save(self, model: Any, folder: Path) -> None:
        with self._generator(model).exporting(folder):
            super().save(model, folder)

    def _generator(self, model: Any) -> TextGenerator:
        return TextGenerator(self, model, self.target_tokenizer.parser)

    def _notes_on_targets(self, examples: list[Example], each_ids: list[list[int]]) -> Arrays:
        """Returns the column of notes on the targets that their own tokens do not give back."""
        notes, parser = Notes(), self.target_tokenizer.parser
        for example, ids in zip(examples, each_ids, strict=True):
            if example.target is None or len(ids) >= self.max_target_length:
                continue
            if not parser.survives_tokenizer(example.target, ids):
                notes.add(CHANGED_BY_TOKENIZER, example.row)
        return notes.column(len(examples))

    def _warn_of_unknown_tokens(self, side: str, share: float, examples: Examples) -> None:
        texts = (getattr(example, side) or "" for example in itertools.islice(examples, _EXAMPLES_TO_SEARCH))
        characters = [character for character, _ in Counter("".join(texts)).most_common()]
        ids = (
            self.target_tokenizer.encode(characters, 16)[0]
            if side == "target"
            else self.tokenizer(characters).input_ids
        )
        lost = [quoted(each) for each, own in zip(characters, ids, strict=True) if self.tokenizer.unk_token_id in own]
        log.warning(
            "%.1f%% of the %ss' tokens are %s, which the model can neither read nor write%s. "
            "Choose a model whose tokenizer knows this language, such as mT5 or ByT5.",
            100 * share,
            side,
            self.tokenizer.unk_token,
            f". The tokenizer lacks {listed(lost)}" if lost else "",
        )
