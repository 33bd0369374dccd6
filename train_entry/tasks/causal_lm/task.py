"""The causal-LM task's model and batches."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from torch import Tensor

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.console import log
from train_entry.data.encoded import Arrays
from train_entry.data.language.examples import Document, Example
from train_entry.data.mixing.streams import Mixture, by_source
from train_entry.data.splits import unchecked_split
from train_entry.data.streams import Examples
from train_entry.data.token_files.pairs import corpus_of
from train_entry.errors import InputError
from train_entry.models.generation.keys import check_token_ids
from train_entry.models.language.balancing import Balancing, asks_for_balancing, configured_balancing
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.language.logprobs import token_logprobs
from train_entry.scorers.calling import ScorerRow
from train_entry.tasks.base import Draw, Statistics
from train_entry.tasks.causal_lm.spec import CausalLMSpec
from train_entry.tasks.language.corpus_checks import check_ids
from train_entry.tasks.language.decoder import Decoder
from train_entry.tasks.language.metrics import language_scores, target_statistics
from train_entry.tasks.language.splits import CorpusSplit, ShardSplit, TextBatch, report_notes
from train_entry.tasks.specs import Splits
from train_entry.tasks.step import Step
from train_entry.tasks.transformer.task import TransformerTask

Split = ShardSplit | CorpusSplit


class CausalLM(CausalLMSpec, TransformerTask):
    """Trains a decoder to predict the next token: of all raw text, of completions, and of the assistant's turns."""

    auto_class = transformers.AutoModelForCausalLM
    writes_text = True
    default_max_length = 2048
    decoder: Decoder
    _train_examples: Examples = ()
    _balancing: Balancing | None = None

    def setup(self, splits: Splits) -> None:
        self._train_examples = splits.train

    def prepare_preview(self) -> None:
        # The template depends on the first examples alone, so `--row` need not wait for a count of all.
        is_counted = self.experiment.has_own_task or self.data_keys.named_sources
        self.setup(self.splits() if is_counted else Splits(*unchecked_split(self.data_keys, self.read)))
        super().prepare_preview()

    def after_tokenizer_loaded(self, is_trained: bool) -> None:
        self.decoder = Decoder(self, None if is_trained else self._train_examples)

    def after_model_loaded(self, model: Any) -> None:
        check_token_ids(self.model_keys.generation_keys, self.vocabulary_size)

    def build_model(self) -> Any:
        model = super().build_model()
        if asks_for_balancing(model) and self.context.build.adds_balancing_loss:
            self._balancing = configured_balancing(model)
        elif asks_for_balancing(model):
            log.warning("This run began without the loss that balances its experts, and goes on so. A new run adds it.")
        return model

    def untrained_tokens(self, model: Any) -> list[int]:
        return self.decoder.untrained_tokens(model)

    def tokenizing_keys(self) -> list[Any]:
        return [*super().tokenizing_keys(), *self.decoder.chats.cache_keys]

    def tokenized(self, examples: list[Example], with_prompts: bool = False) -> Arrays:
        return self.decoder.example_tokenizer.shard(examples, with_prompts)

    def encode(self, examples: Examples, training: bool) -> Split:
        if (corpus := corpus_of(examples)) is not None:
            return CorpusSplit(corpus, examples, self.tokenizer, self.max_length)
        stream, with_prompts = self.as_stream(examples), not training or self.experiment.validation.on_train
        spec = MapSpec(
            cache_keys=lambda: [["tokens", stream.key, *self.tokenizing_keys(), with_prompts]],
            encode=lambda chunk: [self.tokenized(chunk, with_prompts)],
            activity="Tokenizing {} examples",
            report=lambda table: report_notes(table, len(stream)),
        )
        is_raw_text = any(isinstance(next(iter(source)), Document) for source in by_source(stream).values())
        return ShardSplit(CachedMap(stream, spec, self.context.cache), is_raw_text, training)

    def precompute(self, data: Split, examples: Examples, training: bool) -> Split:
        """Tokenizes the examples, or checks the ids in token files, which one rank reads for all."""
        if isinstance(data, CorpusSplit):
            for file in data.corpus.files:
                check_ids(file, self.vocabulary_size, self.context)
            return data
        data.encoding.run(self.context.ranks)
        if not data.has_targets.any() and (row := next(iter(examples)).row).is_labelled:
            raise row.error(
                f"neither this example nor any other has a token of its answer within the first "
                f"{self.max_length:,} tokens, so there is no loss. Raise data.max_length, or shorten the prompts."
            )
        return data

    def encode_for_prediction(self, examples: Examples) -> Split:
        data: Split = super().encode_for_prediction(examples)
        if len(data) != len(examples):
            raise InputError(
                "This split is raw text whose documents are split or left out, so its rows cannot have one "
                "prediction each. Give the prompts as a file of text, with --data."
            )
        return data

    def count_targets(self, sequences: Examples) -> int:
        data = self.encode(sequences, training=True)
        return int(data.lengths.sum()) - len(data)

    def lengths(self, data: Split) -> np.ndarray:
        return data.lengths

    def source_sizes(self, data: ShardSplit, examples: Mixture) -> dict[str, int]:
        return data.source_sizes()

    def batch(self, data: Split, draw: Draw) -> TextBatch:
        tokens, is_target = data.take(draw.indices)
        return TextBatch(tokens, is_target, data.prompts(draw.indices) if draw.epoch is None else None)

    def prepare_step(self, model: Any, step: Step) -> dict[int, Any]:
        """Counts the routers' choices over the whole batch, which the balancing loss of each micro-batch needs."""
        if not (balancing := self._balancing) or step.number is None:
            return step.micro_batches

        def choices(batch: TextBatch) -> Tensor:
            router_logits = self.forward(model, batch).router_logits
            assert router_logits is not None
            return balancing.choices(router_logits)

        shares = balancing.shares(step.gather(step.map(choices)).values())
        return {number: replace(batch, expert_shares=shares) for number, batch in step.micro_batches.items()}

    def loss_weights(self, done: float | None) -> dict[str, float]:
        weights = super().loss_weights(done)
        return weights | {"balancing": self._balancing.weight} if self._balancing and done is not None else weights

    def counts(self, batch: TextBatch) -> dict[str, int]:
        counts = {"loss": int(batch.is_target.sum())}
        return counts | {"balancing": len(batch.tokens.ids)} if self._balancing else counts

    def forward(self, model: Any, batch: TextBatch) -> Logprobs:
        is_balanced = self._balancing is not None and model.training
        return token_logprobs(
            model, batch.tokens, batch.is_target, self.adaptations, weights=1.0, router_logits=is_balanced
        )

    def losses(self, output: Logprobs, batch: TextBatch) -> dict[str, Tensor]:
        losses = {"loss": -output.total}
        if self._balancing and output.router_logits is not None and batch.expert_shares is not None:
            losses["balancing"] = self._balancing.loss_sum(output.router_logits, batch.expert_shares)
        return losses

    def statistics(self, model: Any, output: Logprobs, batch: TextBatch) -> Statistics:
        statistics = target_statistics(np.add.reduceat(batch.is_target, batch.tokens.starts), int(output.correct))
        if self.scores_generations:
            statistics |= self.decoder.generator(model).statistics(batch.prompts)
        return statistics

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        return language_scores(statistics, losses["loss"])

    def scorer_rows(self, data: Split, examples: Examples) -> dict[int, ScorerRow]:
        return data.scorer_rows(examples) if isinstance(data, ShardSplit) else {}

    def predictions(self, model: Any, batch: TextBatch) -> list[dict[str, Any]]:
        assert batch.prompts
        return self.decoder.generator(model).predictions(batch.prompts)

    def save(self, model: Any, folder: Path) -> None:
        with self.decoder.generator(model).exporting(folder):
            super().save(model, folder)
