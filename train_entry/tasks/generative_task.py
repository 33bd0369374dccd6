"""What causal LM and seq2seq share: a loss over target tokens, generation, and its metrics."""

import math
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
from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.language.generation import Generated, Generator
from train_entry.models.language.generation_config import check_token_ids, generation_settings
from train_entry.models.language.generation_keys import Generation
from train_entry.models.language.scores import TargetScores
from train_entry.models.sources import ModelSource, source_of
from train_entry.models.tokens import Tokens
from train_entry.randomness import seed_for
from train_entry.tasks.base import Statistics
from train_entry.tasks.generative_spec import GenerativeSpec
from train_entry.tasks.text_metrics import answer_in, text_scores, text_statistics
from train_entry.tasks.transformer_task import TransformerTask


@dataclass(frozen=True)
class Prompts:
    """What the model generates from, for each example of a batch."""

    tokens: Tokens
    rows: np.ndarray
    """Each example's number in its split, (examples,), which seeds its samples."""
    references: list[str | None]
    """The text that each should give, as the data has it. An example with None is left out of the metrics."""


@dataclass(frozen=True)
class Batch:
    """A batch of a generative task. A task adds the tensors that its `forward` takes."""

    target_count: int
    prompts: Prompts | None
    """None in training."""


class GenerativeTask(GenerativeSpec, TransformerTask):
    """A transformer task whose `forward` gives `TargetScores`, and whose batches outside training have prompts."""

    def stop_ids(self) -> list[int]:
        """Returns the tokens with which this task's targets end. Generation stops on them, also after the export."""
        return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]

    def start_tokens(self, model: Any) -> dict[str, int]:
        """Returns the keys of `GenerationConfig` that make a generation begin as this task's targets do."""
        return {}

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": batch.target_count}

    def losses(self, output: TargetScores, batch: Batch) -> dict[str, Tensor]:
        return {"loss": output.loss}

    def statistics(self, model: Any, output: TargetScores, batch: Batch) -> Statistics:
        statistics = {"targets": batch.target_count, "correct": int(output.correct)}
        prompts = batch.prompts
        if not (self.scores_generations and prompts and any(text is not None for text in prompts.references)):
            return statistics
        pairs = zip(self._generate(model, prompts), prompts.references, strict=True)
        scored = [(generated, reference) for generated, reference in pairs if reference is not None]
        texts, references = [generated.text for generated, _ in scored], [reference for _, reference in scored]
        statistics["cut"] = sum(generated.finish_reason == "length" for generated, _ in scored)
        return statistics | text_statistics(texts, references, self.experiment.validation.answer_pattern)

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = statistics["correct"] / max(1, statistics["targets"])
        # A higher loss would overflow a float.
        scores = {"perplexity": math.exp(min(losses["loss"], 700)), "token_accuracy": accuracy}
        if "texts" not in statistics:
            return scores
        _report_generations(statistics)
        return scores | text_scores(statistics)

    def predictions(self, model: Any, batch: Batch) -> list[dict[str, Any]]:
        assert batch.prompts
        pattern = self.experiment.validation.answer_pattern
        return [
            {"prediction": generated.text}
            | ({} if pattern is None else {"answer": answer_in(generated.text, pattern)})
            | {"finish_reason": generated.finish_reason}
            for generated in self._generate(model, batch.prompts)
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

    def _generation_settings(self, model: Any) -> dict[str, Any]:
        keys = self.model_keys.generation or Generation()
        return generation_settings(model, keys, self.stop_ids(), self.start_tokens(model))

    def _generate(self, model: Any, prompts: Prompts) -> list[Generated]:
        generator = Generator(model, self.tokenizer, self._generation_settings(model), self.context.check_not_stopped)
        seeds = [seed_for(self.experiment.seed, "samples", row) for row in prompts.rows.tolist()]
        return generator.generate(prompts.tokens, seeds)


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
