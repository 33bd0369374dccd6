"""The causal-LM task's model and batches."""

import itertools
from dataclasses import dataclass
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.encoded.columns import Arrays
from train_entry.data.language.chats import Chat
from train_entry.data.language.examples import Completion, Example
from train_entry.data.token_files import Corpus, corpus_of, sequence_lengths
from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.language.logprobs import token_logprobs
from train_entry.models.sources import ModelSource
from train_entry.models.text.tokens import Tokens
from train_entry.tasks.base import Draw, Examples, Splits
from train_entry.tasks.causal_lm.spec import DEFAULT_MAX_LENGTH, CausalLMSpec
from train_entry.tasks.chats.response_format import infer_response_format, reasoning_switch
from train_entry.tasks.chats.responses import THINK, ResponseFormat, ResponseParser
from train_entry.tasks.chats.template import ChatTemplate
from train_entry.tasks.chats.template_source import alpaca_template, read_template, with_defaults
from train_entry.tasks.chats.writing import ExampleWriter
from train_entry.tasks.language import generative_task
from train_entry.tasks.language.corpus_checks import check_ids, check_vocabulary
from train_entry.tasks.language.generative_task import report_notes
from train_entry.tasks.language.language_model_task import LanguageModelTask
from train_entry.tasks.language.splits import CorpusSplit, ShardSplit
from train_entry.tasks.language.tokenizing import ExampleTokenizer

Split = ShardSplit | CorpusSplit

_TRAINED_ON = "podtrain_trained_on"
"""The entry of the exported tokenizer's config that says how a plain prompt is to be written for the model."""
_REASONS = "podtrain_reasons"
"""The entry there that says that the model was trained on reasoning."""
_EXAMPLES_TO_SEARCH = 1000


@dataclass(frozen=True)
class Batch(generative_task.Batch):
    """Packed sequences, and whether each of their tokens is a target, (tokens,)."""

    tokens: Tokens
    is_target: np.ndarray
    is_raw_text: bool
    ends_uneven_split: bool
    """Whether this has the last sequence of a split that has more or fewer sequences than examples."""
    expert_shares: Tensor | None = None
    """The share of the whole step's tokens that goes to each expert, (experts,), for the balancing loss."""


class CausalLM(CausalLMSpec, LanguageModelTask):
    """Trains a decoder to predict the next token: of all raw text, of completions, and of the assistant's turns."""

    auto_class = transformers.AutoModelForCausalLM
    _first_example: Any = None
    """The first training example, whose shape stands for that of the training data."""
    _has_new_template = False
    _data_has_reasoning = False
    _has_switched_reasoning_on = False
    _response_format: ResponseFormat | None = None
    _template: ChatTemplate
    _example_tokenizer: ExampleTokenizer | None = None

    def setup(self, splits: Splits) -> None:
        super().setup(splits)
        self._first_example = next(iter(splits.train))
        if isinstance(self._first_example, Chat | Completion):
            self._data_has_reasoning = any(map(_has_reasoning, itertools.islice(splits.train, _EXAMPLES_TO_SEARCH)))

    def prepare_preview(self) -> None:
        self.setup(self.splits())
        super().prepare_preview()

    def load_pretrained(self, path: ModelPath) -> Any:
        model = super().load_pretrained(path)
        if (named := self.model_keys.chat_template) and _TRAINED_ON not in self.tokenizer.init_kwargs:
            self.tokenizer.chat_template = read_template(named, self.context.revisions)
        self._start_using_tokenizer()
        return model

    def stop_ids(self) -> list[int]:
        of_turns = self._template.stop_ids if self._writes_chats() else []
        return list(dict.fromkeys([*of_turns, *super().stop_ids()]))

    def untrained_tokens(self, model: Any) -> list[int]:
        of_targets = super().untrained_tokens(model)
        if not self._writes_chats():
            return of_targets
        stored = None if self._has_new_template else model.generation_config.eos_token_id
        known = [stored] if isinstance(stored, int) else stored or []
        return list(dict.fromkeys([*of_targets, *(id_ for id_ in self._template.stop_ids if id_ not in known)]))

    def response_format(self) -> ResponseFormat:
        if self._response_format is None:
            has_turns = self.tokenizer.chat_template and (self._writes_chats() or self._prompts_as_chats())
            self._response_format = infer_response_format(self._template) if has_turns else ResponseFormat()
        return self._response_format

    def can_reason(self) -> bool:
        knows_tags = self._writes_chats() and THINK.opening in str(self.tokenizer.chat_template)
        return bool(self.response_format().reasoning or knows_tags or self.tokenizer.init_kwargs.get(_REASONS))

    def rules_version(self, train_data: Any, val_data: Any) -> int:
        return 2 if self._has_switched_reasoning_on else super().rules_version(train_data, val_data)

    def tokenizing_keys(self) -> list[Any]:
        params = self.model_keys.model_dump(mode="json")["chat_template_params"]
        return [*super().tokenizing_keys(), self._prompts_as_chats(), self._writes_chats(), params]

    def tokenized(self, examples: list[Example], with_prompts: bool = False) -> Arrays:
        if self._example_tokenizer is None:
            alpaca_as_chats = self.data_keys.use_chat_template is not False
            parser = ResponseParser(self.tokenizer, self.response_format(), self.stop_ids())
            writer = ExampleWriter(self.tokenizer, self._template, self._prompts_as_chats(), alpaca_as_chats)
            self._example_tokenizer = ExampleTokenizer(self.tokenizer, writer, parser, self.max_length)
        return self._example_tokenizer.shard(examples, with_prompts)

    def encode(self, examples: Examples, training: bool) -> Split:
        if (corpus := corpus_of(examples)) is not None:
            return self._encode_corpus(corpus, examples)
        stream, with_prompts = self.as_stream(examples), not training or self.experiment.validation.on_train
        encoder = MapSpec(
            cache_keys=lambda: [["tokens", stream.key, *self.tokenizing_keys(), with_prompts]],
            encode=lambda chunk: [self.tokenized(chunk, with_prompts)],
            activity="Tokenizing {} examples",
            report=lambda table: report_notes(table, len(stream)),
        )
        return ShardSplit(
            CachedMap(stream, encoder, self.context), len(stream), not self.has_references(stream), training
        )

    def precompute(self, data: Split, examples: Examples, training: bool) -> Split:
        """Tokenizes the examples, or checks the ids in token files, which one rank reads for all."""
        if isinstance(data, ShardSplit):
            data.encoding.run(self.context.ranks)
            if not data.has_targets.any() and (row := next(iter(examples)).row).is_labelled:
                raise row.error(
                    f"neither this example nor any other has a token of its answer within the first "
                    f"{self.max_length:,} tokens, so there is no loss. Raise data.max_length, or shorten the prompts."
                )
        elif corpus := corpus_of(examples):
            for file in corpus.files:
                check_ids(file, self.vocabulary_size, self.context)
        return data

    def count_targets(self, sequences: Examples) -> int:
        data = self.encode(sequences, training=True)
        return int(data.lengths.sum()) - len(data)

    def lengths(self, data: Split) -> np.ndarray:
        return data.lengths

    def batch(self, data: Split, draw: Draw) -> Batch:
        tokens, is_target = data.take(draw.indices)
        prompts = data.prompts(draw.indices) if draw.epoch is None else None
        ends_uneven_split = len(data) != data.example_count and len(data) - 1 in draw.indices
        target_rows = int(np.logical_or.reduceat(is_target, tokens.starts).sum())
        return Batch(int(is_target.sum()), target_rows, prompts, tokens, is_target, data.is_raw_text, ends_uneven_split)

    def target_ids(self, batch: Batch) -> Tensor:
        return batch.tokens.ids[batch.is_target]

    def forward(self, model: Any, batch: Batch) -> Logprobs:
        is_balanced = self._balancing is not None and model.training
        return token_logprobs(
            model, batch.tokens, batch.is_target, self.adaptations, weights=1.0, router_logits=is_balanced
        )

    def predictions(self, model: Any, batch: Any) -> list[dict[str, Any]]:
        if not batch.is_raw_text:
            return super().predictions(model, batch)
        if batch.ends_uneven_split:
            raise InputError(
                "This split is raw text whose documents are split or left out, so its rows cannot have one "
                "prediction each. Give the prompts as a file of text, with --data."
            )
        tokens = batch.prompts.tokens
        openings = [self.tokenizer.decode(ids.tolist()) for ids in tokens.ids.split(tokens.lengths.tolist())]
        predictions = super().predictions(model, batch)
        return [{"prompt": opening} | each for opening, each in zip(openings, predictions, strict=True)]

    def _load_tokenizer(self) -> tuple[TransformerModel, ModelSource | None, bool]:
        loaded = super()._load_tokenizer()
        first, named, wish = self._first_example, self.model_keys.chat_template, self.data_keys.use_chat_template
        is_alpaca = isinstance(first, Chat) and first.is_alpaca
        if named:
            self.tokenizer.chat_template = read_template(named, self.context.revisions)
            self._has_new_template = True
        elif is_alpaca and wish is not False and not self.tokenizer.chat_template:
            log.info('The model has no chat template, so "### Instruction:" and "### Response:" head the turns.')
            self.tokenizer.chat_template = alpaca_template(self.tokenizer)
        if isinstance(first, Chat):
            on_chats = not is_alpaca or wish is not False
        else:
            on_chats = isinstance(first, Completion) and (bool(named) if wish is None else wish)
        self.tokenizer.init_kwargs[_TRAINED_ON] = "chats" if on_chats else "text"
        if self._data_has_reasoning:
            self.tokenizer.init_kwargs[_REASONS] = True
        if self._writes_chats():
            self._write_variables_into_template()
        self._start_using_tokenizer()
        return loaded

    def _write_variables_into_template(self) -> None:
        """Makes the training's variables the template's defaults, so that the export has the same prompt anywhere."""
        params, switch = self.model_keys.model_dump(mode="json")["chat_template_params"], {}
        if self._data_has_reasoning:
            switch = reasoning_switch(ChatTemplate(self.tokenizer, params))
        for name in switch.keys() - params.keys():
            log.info("The data has reasoning, so the chat template gets %s: true (model.chat_template_params).", name)
            self._has_switched_reasoning_on = True
        self.tokenizer.chat_template = with_defaults(self.tokenizer.chat_template, switch | params)

    def _record_limits(self, model: Any, ignore_tokenizer_limit: bool) -> None:
        # Without data.max_length, the limit is the lower of the tokenizer's and the model's.
        if ignore_tokenizer_limit or self.tokenizer.model_max_length > DEFAULT_MAX_LENGTH:
            self.tokenizer.model_max_length = DEFAULT_MAX_LENGTH
        super()._record_limits(model, ignore_tokenizer_limit=False)

    def _start_using_tokenizer(self) -> None:
        self._template = ChatTemplate(self.tokenizer, self.model_keys.chat_template_params, self.is_lenient)
        self._example_tokenizer = self._response_format = None

    def _writes_chats(self) -> bool:
        """Tells whether the model is trained on chats. One from elsewhere is taken to be, if it has a template."""
        return bool(self.tokenizer.chat_template) and self.tokenizer.init_kwargs.get(_TRAINED_ON) != "text"

    def _prompts_as_chats(self) -> bool:
        wish = self.data_keys.use_chat_template
        return self._writes_chats() if wish is None else wish

    def _encode_corpus(self, corpus: Corpus, examples: Examples) -> CorpusSplit:
        for file in corpus.files:
            check_vocabulary(file, self.tokenizer)
        lengths = sequence_lengths(corpus, examples)
        if lengths.max() < 2:
            raise InputError(f"{corpus.files[0].data} has no sequence of two tokens or more, so there is no loss.")
        if short := int((lengths < 2).sum()):
            log.warning("%s sequences have fewer than two tokens, and are left out.", f"{short:,}")
        return CorpusSplit(examples, lengths, self.max_length)


def _has_reasoning(example: Any) -> bool:
    if isinstance(example, Chat):
        answers = (turn.message for turn in example.turns if turn.is_trained)
        return any("reasoning_content" in each or THINK.closing in each["content"] for each in answers)
    return isinstance(example, Completion) and THINK.closing in (example.completion or "")
