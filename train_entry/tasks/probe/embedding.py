"""Texts as vectors: computed once, shared out over the processes, and cached."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.config.section import ModelPath
from train_entry.console import log
from train_entry.data.plan import evaluation_batches
from train_entry.distributed.context import Context
from train_entry.errors import InputError, listed
from train_entry.models.config import DEFAULT_MAX_LENGTH
from train_entry.models.forward import layer_states
from train_entry.models.padding import sees_padding
from train_entry.models.sources import Source, loading, model_folder, source_of
from train_entry.models.tokens import Tokens, tokenize
from train_entry.pod_contract import FIRST_RELEASE
from train_entry.runs.identity import model_identity
from train_entry.storage.records import digest
from train_entry.tasks.probe.spec import ProbeModel, View

_KEY = "model.language_model"
_BATCH_TOKENS = 2048
_WHOLE_TEXTS = "whole texts"


class Embedder:
    def __init__(self, path: ModelPath, keys: ProbeModel, max_length: int | None, context: Context) -> None:
        self.path = path
        self.keys = keys
        self.max_length = max_length
        self.context = context
        self._done: dict[str, Tensor] = {}

    def embed(self, texts: Sequence[str]) -> Tensor:
        content = digest(json.dumps(texts).encode())
        if not self._done and self.keys.pooling == "cls":
            self._warn_of_a_decoder()
        if content not in self._done:
            self._done[content] = self._recalled_or_computed(texts, content)
        return self._done[content]

    def width(self) -> int:
        """Returns the number of values in an embedding. It needs no other rank, and no language model once cached."""
        view = View(layer=self.keys.layer)
        if (cached := self.context.cache.get(self._width_key(view))) is not None:
            return int(cached)
        encoder, tokenizer, _ = self._language_model
        tokens = self.context.to_device(tokenize(tokenizer, ["a"], None, DEFAULT_MAX_LENGTH).take(np.arange(1)))
        with torch.no_grad():
            return int(layer_states(encoder, tokens, self._layers([view]))[0].shape[1])

    def files(self) -> list[Path]:
        """Of a language model that cannot be had from the hub."""
        return (
            []
            if self.path.on_hub
            else [file for file in sorted(model_folder(self.path).glob("[!.]*")) if file.is_file()]
        )

    @functools.cached_property
    def _identity(self) -> Any:
        return self.context.ranks.run_on_main(lambda: model_identity(self.path, self.context.revisions, _KEY))

    @functools.cached_property
    def _source(self) -> Source:
        return source_of(self.path, self.context.revisions, _KEY)

    @functools.cached_property
    def _corrections(self) -> list[str]:
        """Names what these embeddings owe to corrections since the first release, for the key of their cache."""
        as_first_release = self.context.first_version == FIRST_RELEASE

        def find() -> list[str]:
            source = self._source
            config = source.settings()
            found = ["unpadded"] if sees_padding(config) else []
            if self.max_length is None and not as_first_release and source.card():
                positions = config.get("max_position_embeddings") or config.get("n_positions") or 0
                limit = source.settings("tokenizer_config.json").get("model_max_length", 0)
                found += [_WHOLE_TEXTS] if limit < (positions if positions > 0 else DEFAULT_MAX_LENGTH) else []
            return found

        corrections = self.context.ranks.run_on_main(find)
        if corrections and as_first_release:
            log.info(
                "Notice: podtrain %s let padding change the embeddings of %s. It no longer does, so losses and "
                "scores differ from the stored ones. Train again with --overwrite for a head that never saw padding.",
                FIRST_RELEASE,
                self.path,
            )
        return corrections

    @functools.cached_property
    def _language_model(self) -> tuple[Any, Any, int]:
        # Imported here, so that a run whose embeddings are cached never waits for transformers.
        import transformers

        from train_entry.models.building import load_tokenizer, max_length, unloaded_weights

        source = self._source
        tokenizer = load_tokenizer(source, _KEY)
        # Whether the model is loaded must not shift the random numbers that follow.
        with loading(_KEY, self.path), torch.random.fork_rng(devices=[]):
            model, report = source.load_model(transformers.AutoModel, dtype=torch.float32, output_loading_info=True)
        limit = max_length(model, tokenizer, self.max_length, _WHOLE_TEXTS in self._corrections)
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        if lost := unloaded_weights(model, encoder, report):
            problem = f"{_KEY}: {self.path} has no weights for {listed(lost, 2)}, which would be random."
            if self.context.first_version != FIRST_RELEASE:
                raise InputError(f"{problem} Choose a model whose architecture transformers itself supports.")
            log.warning("%s", problem)
        return encoder.eval().to(self.context.device), tokenizer, limit

    def _warn_of_a_decoder(self) -> None:
        """Warns if the first token's state ignores the rest of the text. No config value says so for all models."""

        def is_causal() -> Tensor:
            encoder, tokenizer, limit = self._language_model
            tokens = self.context.to_device(tokenize(tokenizer, ["a b", "a c"], None, limit).take(np.arange(2)))
            with torch.no_grad():
                (states,) = layer_states(encoder, tokens, [encoder.config.num_hidden_layers])
            first, second = tokens.ids.split(tokens.lengths.tolist())
            are_equal = torch.allclose(states[0], states[len(first)], atol=1e-6)
            return torch.tensor([are_equal and not first.equal(second)])

        if self.context.cache.get_or_compute(["is causal", self._identity], is_causal).item():
            log.warning(
                "model.pooling: cls reads the first token, and in %s that token sees none of the text after it. "
                "Set model.pooling to last or mean.",
                self.path,
            )

    def _width_key(self, view: View) -> list[Any]:
        return ["width", self._source.settings(), view.layer]

    def _store_width(self, view: View, vectors: Tensor) -> None:
        self.context.cache.get_or_compute(self._width_key(view), lambda: torch.tensor([vectors.shape[1]]))

    def _layers(self, views: list[View]) -> list[int]:
        """Returns the number of each view's layer, and refuses one that the language model lacks."""
        depth = self._language_model[0].config.num_hidden_layers
        layers = [depth if view.layer is None else view.layer for view in views]
        if max(layers) > depth:
            raise InputError(f"model.layer: {self.path} has layers 0 to {depth}, and no layer {max(layers)}.")
        return layers

    def _recalled_or_computed(self, texts: Sequence[str], content: str) -> Tensor:
        corrections = self._corrections

        def key(view: View) -> list[Any]:
            return ["embeddings", content, self._identity, self.max_length, view.layer, view.pooling, *corrections]

        own = View(layer=self.keys.layer, pooling=self.keys.pooling)
        found = self.context.cache.get(key(own))
        if found is not None:
            self._store_width(own, found)
            return found
        depth = self._language_model[0].config.num_hidden_layers
        others = [view for view in self.keys.also_cache if self.context.cache_folder and (view.layer or 0) <= depth]
        views = list(dict.fromkeys([own, *others]))
        vectors = self._compute(texts, views)
        for view, its in zip(views, vectors, strict=True):
            self.context.cache.put(key(view), its)
            self._store_width(view, its)
        return vectors[0].clone()

    def _compute(self, texts: Sequence[str], views: list[View]) -> Tensor:
        """(views, texts, width), from one pass."""
        encoder, tokenizer, limit = self._language_model
        layers = self._layers(views)
        log.info("Embedding %s texts with %s.", f"{len(texts):,}", self.path)
        sequences = tokenize(tokenizer, texts, None, limit)
        batches = evaluation_batches(len(sequences), sequences.lengths, None, _BATCH_TOKENS)

        def compute(indices: np.ndarray) -> np.ndarray:
            tokens = self.context.to_device(sequences.take(indices))
            with torch.no_grad():
                pairs = zip(layer_states(encoder, tokens, layers), views, strict=True)
                return torch.stack([_pooled(states, tokens, view.pooling) for states, view in pairs]).cpu().numpy()

        vectors = np.concatenate(list(self.context.map_distributed(batches, compute)), axis=1)
        return torch.from_numpy(vectors[:, np.argsort(np.concatenate(batches))])


def _pooled(states: Tensor, tokens: Tokens, pooling: str) -> Tensor:
    if pooling == "mean":
        return torch.stack([rows.mean(0) for rows in states.split(tokens.lengths.tolist())])
    return states[tokens.starts if pooling == "cls" else tokens.starts + tokens.lengths - 1]
