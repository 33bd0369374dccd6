"""What causal LM and seq2seq share: a loss over target tokens, generation, and its metrics."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor
from transformers import CONFIG_MAPPING, AutoModelForSeq2SeqLM
from transformers.models.auto.modeling_auto import (
    MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
)

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.encoded.columns import Table
from train_entry.data.encoded.notes import Notes
from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.generation.config import as_list, check_token_ids, generation_settings
from train_entry.models.generation.generate import Generated, Generator
from train_entry.models.generation.keys import DEFAULT_MAX_NEW_TOKENS, Generation
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.sources import ModelSource, source_of
from train_entry.models.text.tokens import Tokens
from train_entry.randomness import seed_for
from train_entry.tasks.base import Statistics
from train_entry.tasks.chats.responses import Response, ResponseFormat, ResponseParser
from train_entry.tasks.chats.tool_calls import Tools
from train_entry.tasks.language.generative_spec import GENERATION_METRICS, GenerativeSpec
from train_entry.tasks.language.text_metrics import answer_in, response_statistics, text_scores
from train_entry.tasks.transformer.task import TransformerTask


@dataclass(frozen=True)
class Prompts:
    """What the model generates from, for each example of a batch."""

    tokens: Tokens
    rows: np.ndarray
    """Each example's number in its split, (examples,), which seeds its samples."""
    references: list[str | None]
    """The text that each should give, as it is written for training. An example with None has no answer."""
    tools: Sequence[Tools] | None = None
    """The tools that each may call."""

    def contexts(self) -> list[tuple[list[int], Tools]]:
        """Returns each example's prompt and tools, which a `ResponseParser` takes beside a response."""
        ids = [each.tolist() for each in self.tokens.ids.cpu().split(self.tokens.lengths.tolist())]
        return list(zip(ids, self.tools or [()] * len(ids), strict=True))


@dataclass(frozen=True)
class Batch:
    """A batch of a generative task. A task adds the tensors that its `forward` takes."""

    target_count: int
    target_rows: int
    """The number of sequences that have a target."""
    prompts: Prompts | None
    """None in training."""


class GenerativeTask(GenerativeSpec, TransformerTask):
    """A transformer task whose `forward` gives `Logprobs`, and whose batches outside training have prompts."""

    def stop_ids(self) -> list[int]:
        """Returns the tokens with which this task's targets end. Generation stops on them, also after the export."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def start_tokens(self, model: Any) -> dict[str, int]:
        """Returns the keys of `GenerationConfig` that make a generation begin as this task's targets do."""
        return {}

    def response_format(self) -> ResponseFormat:
        """Returns the markers with which this task's targets are written."""
        return ResponseFormat()

    def hidden_ids(self) -> list[int]:
        """Returns the tokens that the tokenizer itself puts into each target, and that are no part of its text."""
        return []

    def can_reason(self) -> bool:
        """Tells whether reasoning is to be expected, so that every prediction has a field for it."""
        return False

    def response_parser(self, model: Any) -> ResponseParser:
        """Returns the parser of what the model generates, and of the references."""
        settings = self._generation_settings(model)
        stop_ids, stop_strings = (as_list(settings.get(key)) for key in ("eos_token_id", "stop_strings"))
        return ResponseParser(self.tokenizer, self.response_format(), stop_ids, stop_strings, self.hidden_ids())

    def rules_version(self, train_data: Any, val_data: Any) -> int:
        """Returns the version of the rules by which this run is trained and scored."""
        metric = self.experiment.validation.metric
        is_parsed = self.can_reason() or _total(train_data if metric.startswith("train_") else val_data, "parsed")
        is_revised = _total(train_data, "revised") or _total(val_data, "revised")
        return 2 if is_revised or (is_parsed and metric.removeprefix("train_") in GENERATION_METRICS) else 1

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.target_count}

    def losses(self, output: Logprobs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -output.total}

    def statistics(self, model: Any, output: Logprobs, batch: Batch) -> Statistics:
        statistics = {"targets": batch.target_count, "target_rows": batch.target_rows, "correct": int(output.correct)}
        prompts = batch.prompts
        if not (self.scores_generations and prompts and any(text is not None for text in prompts.references)):
            return statistics
        parser, responses, references, cut = self.response_parser(model), [], [], 0
        generations = self._generate(model, prompts)
        for generated, reference, context in zip(generations, prompts.references, prompts.contexts(), strict=True):
            if reference is not None:
                responses.append(parser.parse(generated.ids, *context))
                references.append(parser.parse_reference(reference, *context))
                cut += generated.finish_reason == "length"
        pattern = self.experiment.validation.answer_pattern
        return statistics | {"cut": cut} | response_statistics(responses, references, pattern)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = statistics["correct"] / max(1, statistics["targets"])
        # A higher loss would overflow a float.
        scores = {"perplexity": math.exp(min(losses["loss"], 700)), "token_accuracy": accuracy}
        scores["target_rows"] = statistics["target_rows"]
        if "texts" not in statistics:
            return scores
        _report_generations(statistics)
        return scores | text_scores(statistics) | {"generation_rows": statistics["texts"]}

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        assert batch.prompts
        parser = self.response_parser(model)
        return [
            self._fields(parser.parse(generated.ids, *context)) | {"finish_reason": generated.finish_reason}
            for generated, context in zip(self._generate(model, batch.prompts), batch.prompts.contexts(), strict=True)
        ]

    def load_pretrained(self, path: ModelPath) -> Any:
        self._check_kind_of_model(source_of(path, self.context.revisions), "model")
        return super().load_pretrained(path)

    def _load_tokenizer(self) -> tuple[TransformerModel, ModelSource | None, bool]:
        model_config, source, ignore_tokenizer_limit = super()._load_tokenizer()
        key = "train.init_from" if self.origin else "model.pretrained" if source else "model.config.model_type"
        self._check_kind_of_model(source, key)
        return model_config, source, ignore_tokenizer_limit

    def _record_limits(self, model: Any, ignore_tokenizer_limit: bool) -> None:
        super()._record_limits(model, ignore_tokenizer_limit)
        check_token_ids(self.model_keys.generation or Generation(), self.vocabulary_size)

    def _check_kind_of_model(self, source: ModelSource | None, key: str) -> None:
        """Refuses a model for the other task. Given BART as a decoder, transformers would silently drop its encoder."""
        hf_config = (source.read_json() if source else {}) | self.model_keys.config
        if self.model_keys.model_class or (model_type := str(hf_config.get("model_type"))) not in CONFIG_MAPPING:
            return
        has_encoder = hf_config.get("is_encoder_decoder", model_type in MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES)
        needs_encoder = self.auto_class is AutoModelForSeq2SeqLM
        if has_encoder and not needs_encoder:
            raise InputError(f"{key}: a {model_type} model has an encoder and a decoder. Use task: seq2seq.")
        if needs_encoder and not has_encoder:
            raise InputError(
                f"{key}: a {model_type} model is no encoder-decoder, as T5 and BART are. "
                "For a decoder, use task: causal_lm."
            )
        if not needs_encoder and _attends_to_later_tokens(hf_config):
            raise InputError(
                f"{key}: this {model_type} model attends to later tokens too, so it would see each token that it is to "
                "predict. Choose a decoder, or use task: masked_lm."
            )

    def _fields(self, response: Response) -> dict[str, Any]:
        fields: dict[str, Any] = {"prediction": response.answer}
        if response.reasoning or self.can_reason():
            fields["reasoning"] = response.reasoning
        if self.response_format().calls:
            fields["tool_calls"] = [call.as_json() for call in response.tool_calls]
        if (pattern := self.experiment.validation.answer_pattern) is not None:
            fields["answer"] = answer_in(response.answer, pattern)
        return fields

    def _generation_settings(self, model: Any) -> dict[str, Any]:
        keys = self.model_keys.generation or Generation()
        if self.can_reason() and not (keys.max_new_tokens or keys.max_length):  # the answer comes only after it
            keys = keys.model_copy(update={"max_new_tokens": max(DEFAULT_MAX_NEW_TOKENS, self.max_length)})
        return generation_settings(model, keys, self.stop_ids(), self.start_tokens(model))

    def _generate(self, model: Any, prompts: Prompts) -> list[Generated]:
        generator = Generator(model, self.tokenizer, self._generation_settings(model), self.context.check_not_stopped)
        seeds = [seed_for(self.experiment.seed, "samples", row) for row in prompts.rows.tolist()]
        return generator.generate(prompts.tokens, seeds)


def report_notes(table: Table, examples: int) -> None:
    """Logs the warnings that the shards of a split hold."""
    notes = Notes()
    notes.add_table(table)
    for warning in notes.warnings(examples):
        log.warning("%s", warning)


def _total(data: Any, count: str) -> int:
    """Returns a count in the shards of an encoded split. Token files have no shards, and a split may be None."""
    return int(data.table.total(count)) if hasattr(data, "table") else 0


def _attends_to_later_tokens(hf_config: dict[str, Any]) -> bool:
    """transformers loads such models for causal LM too, and their loss falls without their learning to write."""
    if hf_config["model_type"] in MODEL_FOR_MASKED_LM_MAPPING_NAMES:
        return not (hf_config.get("is_decoder") or hf_config.get("causal"))  # the second is XLM's name for it
    is_bidirectional = hf_config.get("use_bidirectional_attention") in (True, "all")
    return hf_config["model_type"] == "xlnet" or is_bidirectional or hf_config.get("is_causal") is False


def _report_generations(statistics: Statistics) -> None:
    total = f"{statistics['texts']:,}"
    if cut := statistics["cut"]:
        log.info("%s of %s generations reached the length limit (model.generation.max_new_tokens).", f"{cut:,}", total)
    if unmatched := statistics["references_without_answer"]:
        log.warning(
            "validation.answer_pattern matches nothing in %s of %s references, so each of those is the answer whole.",
            f"{unmatched:,}",
            total,
        )
