"""The seq2seq task's model."""

import itertools
from collections import Counter
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from train_entry.console import log
from train_entry.data.encoded.columns import Arrays, Table, counted, ragged, text_column
from train_entry.data.encoded.notes import Notes
from train_entry.errors import InputError, listed, quoted
from train_entry.models.config import DEFAULT_MAX_LENGTH
from train_entry.models.generation.config import decoder_positions
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.sources import ModelSource
from train_entry.models.text.tokenizing import tokenize
from train_entry.models.text.tokens import Sequences, Tokens, take_tokens
from train_entry.tasks.base import Draw, Examples
from train_entry.tasks.chats.responses import CHANGED_BY_TOKENIZER, ResponseParser
from train_entry.tasks.encoded import EncodedSplit
from train_entry.tasks.language.generative_task import Batch, Prompts, report_notes
from train_entry.tasks.language.language_model_task import LanguageModelTask
from train_entry.tasks.seq2seq.reading import Example
from train_entry.tasks.seq2seq.spec import Seq2SeqSpec
from train_entry.tasks.seq2seq.targets import TargetTokenizer

_MOST_UNKNOWN = 0.01
_EXAMPLES_TO_SEARCH = 1000


@dataclass(frozen=True)
class Encoded(EncodedSplit):
    """A tokenized split, with the columns `ids` of the sources, `target_ids`, `target_counts` and `references`."""


@dataclass(frozen=True)
class PairBatch(Batch):
    """Sources with their targets, which are empty in data that was read without labels."""

    sources: Tokens
    targets: Tokens


class Seq2Seq(Seq2SeqSpec, LanguageModelTask):
    """Trains an encoder-decoder to write each source's target."""

    auto_class = transformers.AutoModelForSeq2SeqLM
    target_tokenizer: TargetTokenizer
    max_target_length: int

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

    def stop_ids(self) -> list[int]:
        return self.target_tokenizer.after[:1]

    def hidden_ids(self) -> list[int]:
        return self.target_tokenizer.before + self.target_tokenizer.after

    def start_tokens(self, model: Any) -> dict[str, int]:
        targets = self.target_tokenizer
        start = getattr(model.config, "decoder_start_token_id", None)
        if hasattr(model, "prepare_decoder_input_ids_from_labels"):  # mBART starts with its target's last token
            labels = torch.tensor([targets.before + targets.after])
            start = int(model.prepare_decoder_input_ids_from_labels(labels)[0, 0])
        tokens = {} if start is None else {"decoder_start_token_id": start}
        return tokens | ({"forced_bos_token_id": targets.before[0]} if targets.languages and targets.before else {})

    def tokenizing_keys(self) -> list[Any]:
        return [*super().tokenizing_keys(), self.max_target_length, self.target_tokenizer.languages]

    def tokenized(self, examples: list[Example]) -> Arrays:
        prefix, unknown = self.data_keys.prefix, self.tokenizer.unk_token_id
        arrays = tokenize(self.tokenizer, [prefix + example.source for example in examples], None, self.max_length)
        texts = [example.target for example in examples if example.target is not None]
        ids, cut = self.target_tokenizer.encode(texts, self.max_target_length)
        remaining = iter(ids)
        each_ids = [[] if example.target is None else next(remaining) for example in examples]
        targets = Sequences.from_lists(each_ids)
        arrays |= self._checked_targets(examples, each_ids)
        arrays |= ragged("target_ids", targets.ids, targets.lengths) | {"target_counts": targets.lengths}
        arrays |= text_column("references", [example.target or "" for example in examples])
        for side, side_ids in (("source", arrays["ids"]), ("target", targets.ids)):
            # GPT-2's tokenizer, which knows every byte, has its end token for <unk>.
            count = 0 if unknown in (None, *self.stop_ids()) else np.count_nonzero(side_ids == unknown)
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

    def encode(self, examples: Examples, training: bool) -> Encoded:
        return Encoded(self.tokenizing(self.as_stream(examples)))

    def precompute(self, data: Encoded, examples: Examples, training: bool) -> Encoded:
        table = data.encoding.run(self.context.ranks)
        for side, column in (("source", "ids"), ("target", "target_ids")):
            unknown, total = table.total(f"unknown_in_{side}"), int(table[column].lengths.sum())
            if unknown > _MOST_UNKNOWN * total:
                self._warn_of_unknown_tokens(side, unknown / total, examples)
        return data

    def lengths(self, data: Encoded) -> np.ndarray:
        return data.table["ids"].lengths + data.table["target_ids"].lengths

    def batch(self, data: Encoded, draw: Draw) -> PairBatch:
        table, indices = data.table, draw.indices
        sources, column = take_tokens(table, indices), table["target_ids"]
        targets = Tokens(torch.from_numpy(column.take(indices)), column.lengths[indices].astype(np.int64))
        prompts = None
        if draw.epoch is None:
            prompts = Prompts(sources, indices, [text or None for text in table["references"].texts(indices)])
        return PairBatch(len(targets.ids), int(np.count_nonzero(targets.lengths)), prompts, sources, targets)

    def target_ids(self, batch: PairBatch) -> torch.Tensor:
        return batch.targets.ids

    def forward(self, model: Any, batch: PairBatch) -> Logprobs:
        smoothing = self.model_keys.label_smoothing if model.training else 0.0
        is_target = np.ones(batch.target_count, bool)
        return token_logprobs(
            model,
            batch.targets,
            is_target,
            self.adaptations,
            sources=batch.sources,
            weights=1.0,
            label_smoothing=smoothing,
        )

    def _record_limits(self, model: Any, ignore_tokenizer_limit: bool) -> None:
        super()._record_limits(model, ignore_tokenizer_limit)
        requested, positions = self.data_keys.max_target_length, decoder_positions(model.config)
        if requested and positions and requested > positions:
            raise InputError(
                f"data.max_target_length: {requested} is more than the model's {positions} positions. Lower it."
            )
        self.max_target_length = requested or positions or DEFAULT_MAX_LENGTH
        self.target_tokenizer = TargetTokenizer(self.tokenizer)
        if languages := self.target_tokenizer.languages:
            log.info("The sources are in %s, and the targets in %s (model.tokenizer_params).", *languages)

    def _checked_targets(self, examples: list[Example], each_ids: list[list[int]]) -> Arrays:
        """Returns notes on the targets that their own tokens do not give back, and counts those with markers."""
        parser = ResponseParser(self.tokenizer, self.response_format(), self.stop_ids(), hidden_ids=self.hidden_ids())
        notes, parsed = Notes(), 0
        for example, ids in zip(examples, each_ids, strict=True):
            if example.target is None:
                continue
            parsed += not parser.is_plain(example.target)
            if len(ids) < self.max_target_length and not parser.survives_tokenizer(example.target, ids):
                notes.add(CHANGED_BY_TOKENIZER, example.row)
        return notes.column(len(examples)) | counted("parsed", parsed)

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
