"""The masked-LM task's masking, model and loss."""

import functools
import itertools
import math
from collections.abc import Collection
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers
from torch import Tensor

from train_entry.cache.cached_map import CachedMap, MapSpec
from train_entry.console import log
from train_entry.data.encoded import Arrays, counted, ragged
from train_entry.data.mixing.streams import Mixture
from train_entry.data.splits import Subset
from train_entry.data.streams import Examples
from train_entry.data.token_files.pairs import Corpus, corpus_of, sequence_lengths
from train_entry.errors import InputError
from train_entry.models.forward import masked_logprobs, token_logits
from train_entry.models.language.cross_entropy import Logprobs
from train_entry.models.text.splitting import DocumentSplitter
from train_entry.models.text.tokens import Tokens, concat_ranges
from train_entry.randomness import seed_for, uniform
from train_entry.tasks.base import Draw, Statistics
from train_entry.tasks.language.corpus_checks import check_ids, check_vocabulary
from train_entry.tasks.masked_lm.filling import MaskedTexts, MaskFiller, TextsToFill
from train_entry.tasks.masked_lm.spec import MaskedLMSpec
from train_entry.tasks.transformer.task import TransformerTask

_MOST_TOKENS_AT_ONCE = 4096


class Masker:
    """BERT's masking: of the chosen tokens, 80% become the mask token, 10% a random token, and 10% stay.

    The choice is a pure function of the seed, the epoch, the example and the position.
    """

    def __init__(self, probability: float, mask_id: int, special_ids: Collection[int], vocabulary_size: int) -> None:
        self.probability = probability
        self.mask_id = mask_id
        self._special = np.array(sorted(special_ids))
        self._ordinary = np.setdiff1d(np.arange(vocabulary_size), self._special)

    def mask(
        self, ids: np.ndarray, lengths: np.ndarray, examples: np.ndarray, seed: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Returns the ids that the model sees, (tokens,), and the chosen positions among them.

        `ids` holds packed sequences of the given `lengths`, and `examples` has each one's index in its split.
        """
        counters = concat_ranges(examples.astype(np.int64) << 24, lengths)
        positions = np.flatnonzero((uniform(counters, seed) < self.probability) & ~np.isin(ids, self._special))
        treatment, replacement = (uniform(counters[positions], seed + offset) for offset in (1, 2))
        masked_ids = ids.copy()
        random_ids = self._ordinary[(replacement * len(self._ordinary)).astype(np.int64)]
        masked_ids[positions] = np.select(
            [treatment < 0.8, treatment < 0.9], [self.mask_id, random_ids], ids[positions]
        )
        return masked_ids, positions


@dataclass(frozen=True)
class Encoded:
    """A split as token sequences, which come from documents or from token files."""

    sequences: Examples
    lengths: np.ndarray
    encoding: CachedMap | None = None
    """What has tokenized the documents."""

    def __len__(self) -> int:
        return len(self.lengths)


@dataclass(frozen=True)
class Batch:
    """Masked sequences, with the chosen positions among their tokens and the original ids there, both (masked,)."""

    tokens: Tokens
    positions: Tensor
    labels: Tensor


class MaskedLM(MaskedLMSpec, TransformerTask):
    """Trains a model to restore masked tokens. The head runs only on the chosen positions."""

    auto_class = transformers.AutoModelForMaskedLM

    @functools.cached_property
    def masker(self) -> Masker:
        tokenizer = self.tokenizer
        if tokenizer.mask_token_id is None:
            raise InputError("model.tokenizer: it has no mask token. Name one in model.tokenizer_params.mask_token.")
        return Masker(
            self.data_keys.mask_probability, tokenizer.mask_token_id, tokenizer.all_special_ids, len(tokenizer)
        )

    def tokenized(self, examples: list[str]) -> Arrays:
        sequences, split = self._splitter.sequences(examples)
        return ragged("ids", sequences.ids, sequences.lengths) | counted("split", split)

    def encode(self, examples: Examples, training: bool) -> CachedMap | Encoded:
        if (corpus := corpus_of(examples)) is None:
            return self.encoding(self.as_stream(examples))
        return self._encode_corpus(corpus, examples)

    def precompute(self, data: CachedMap | Encoded, examples: Examples, training: bool) -> Encoded:
        """Tokenizes documents, or checks the ids in token files, which one rank reads for all."""
        if isinstance(data, CachedMap):
            ids = data.run(self.context.ranks)["ids"]
            data = Encoded(ids, ids.lengths, data)
        if not len(data):
            raise InputError("The data has no tokens.")
        if (corpus := corpus_of(examples)) is not None:
            for file in corpus.files:
                check_ids(file, self.vocabulary_size, self.context)
        if not training and not self._masks_any_token(data):
            raise InputError("The validation data is so small that no token is masked. Give it more text.")
        return data

    def source_sizes(self, data: Encoded, examples: Mixture) -> dict[str, int]:
        assert data.encoding
        return data.encoding.rows_by_source()

    def lengths(self, data: Encoded | TextsToFill) -> np.ndarray:
        return data.lengths

    def batch(self, data: Encoded | TextsToFill, draw: Draw) -> Any:
        if isinstance(data, TextsToFill):
            return data.take(draw.indices)
        ids = np.concatenate([data.sequences[index] for index in draw.indices.tolist()], dtype=np.int64)
        lengths = data.lengths[draw.indices].astype(np.int64)
        if draw.epoch is None:
            seed = seed_for("validation masks")  # without the run's seed, so that runs are compared on the same masks
        elif self.data_keys.named_sources and draw.step is not None:  # an epoch may have a row several times
            seed = seed_for(self.experiment.seed, "masks of a step", draw.step)
        else:
            seed = seed_for(self.experiment.seed, "masks", draw.epoch)
        masked_ids, positions = self.masker.mask(ids, lengths, draw.indices, seed)
        tokens = Tokens(torch.from_numpy(masked_ids), lengths)
        return Batch(tokens, torch.from_numpy(positions), torch.from_numpy(ids[positions]))

    def counts(self, batch: Batch) -> dict[str, int]:
        return {"loss": len(batch.labels)}

    def forward(self, model: Any, batch: Batch) -> Logprobs:
        # A gradient that is added in several parts has bits that depend on what the sum held before.
        adds_to_grad = not self.experiment.train.exact
        return masked_logprobs(model, batch.tokens, batch.positions, batch.labels, self.adaptations, adds_to_grad)

    def losses(self, output: Logprobs, batch: Batch) -> dict[str, Tensor]:
        return {"loss": -output.total}

    def statistics(self, model: Any, output: Logprobs, batch: Batch) -> Statistics:
        return {"masked": len(batch.labels), "correct": int(output.correct)}

    def scores(self, statistics: Statistics, losses: Any) -> dict[str, float]:
        accuracy = statistics["correct"] / max(1, statistics["masked"])
        # A higher loss would overflow a float.
        return {"perplexity": math.exp(min(losses["loss"], 700)), "accuracy": accuracy}

    def encode_for_prediction(self, examples: Examples) -> TextsToFill:
        if corpus_of(examples) is not None:
            raise InputError("Token files have no masks to fill. Name a file of texts with --data.")
        stream, key = self.as_stream(examples), self.tokenizing_keys()
        encoder = MapSpec(
            lambda: [["masks", stream.key, *key]], lambda chunk: [self._filler.windows(chunk)], "Tokenizing {} texts"
        )
        texts = TextsToFill(CachedMap(stream, encoder, self.context.cache))
        table = texts.encoding.run(self.context.ranks)
        if (unmasked := table.total("without masks")) == len(table):
            raise InputError(f"No text has a mask to fill. Write {self.tokenizer.mask_token} in place of a word.")
        if unmasked:
            log.warning("%s of %s texts have no mask, and stay as they are.", f"{unmasked:,}", f"{len(table):,}")
        return texts

    def predictions(self, model: Any, batch: MaskedTexts) -> list[dict[str, Any]]:
        masks = []
        for tokens, first in batch.tokens.parts(_MOST_TOKENS_AT_ONCE):
            rows = batch.positions[(first <= batch.positions) & (batch.positions < first + len(tokens.ids))] - first
            masks += self._filler.candidates(token_logits(model, tokens, rows, self.adaptations)[0])
        ends = batch.mask_counts.cumsum().tolist()
        return [{"masks": masks[start:end]} for start, end in itertools.pairwise([0, *ends])]

    def complete_prediction(self, example: str, prediction: dict[str, Any]) -> dict[str, Any]:
        return {"prediction": self._filler.filled(example, prediction["masks"])} | prediction

    @functools.cached_property
    def _filler(self) -> MaskFiller:
        return MaskFiller(self.tokenizer, self.max_length)

    def _masks_any_token(self, data: Encoded) -> bool:
        return any(len(self.batch(data, Draw(np.array([index]))).labels) for index in range(len(data)))

    @functools.cached_property
    def _splitter(self) -> DocumentSplitter:
        return DocumentSplitter(self.tokenizer, self.max_length)

    def _encode_corpus(self, corpus: Corpus, examples: Examples) -> Encoded:
        """Checks the token files against the model, and leaves out their empty sequences."""
        for file in corpus.files:
            if file.lengths.max(initial=0) > self.max_length:
                raise InputError(
                    f"{file.index}: sequence {file.lengths.argmax() + 1} has {file.lengths.max()} tokens, and the "
                    f"model's positions or data.max_length allow {self.max_length}. "
                    "Raise those, or preprocess with a lower --max-length."
                )
        check_vocabulary(corpus, self.tokenizer)
        lengths = sequence_lengths(corpus, examples)
        if lengths.all():
            return Encoded(examples, lengths)
        log.warning("%d sequences have no tokens, and are left out.", len(lengths) - np.count_nonzero(lengths))
        return Encoded(Subset(examples, np.flatnonzero(lengths)), lengths[lengths > 0])
