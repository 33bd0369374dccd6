"""Embeds texts with a frozen language model. The ranks divide the work, and `data.cache` keeps the result."""

import contextlib
import functools
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from train_entry.cache.cached_map import MODEL_BLOCKS, CachedMap, MapSpec
from train_entry.console import log
from train_entry.context import Context
from train_entry.data.encoded import Arrays, Column, Table, counts_of
from train_entry.data.plan import evaluation_batches
from train_entry.data.streams import Stream
from train_entry.distributed.autocasting import autocast
from train_entry.errors import InputError, listed
from train_entry.models.adaptations import Adaptations
from train_entry.models.config import DEFAULT_MAX_LENGTH, TransformerModel
from train_entry.models.forward import layer_states
from train_entry.models.sources import ModelSource, loading, model_folder, source_of
from train_entry.models.text.tokenizing import report_cut_texts, tokenize
from train_entry.models.text.tokens import Tokens, take_tokens
from train_entry.randomness import seed_for
from train_entry.runs.starting.identity import model_identity
from train_entry.tasks.probe.spec import ProbeSpec, View
from train_entry.tasks.row_examples import RowExample

_KEY = "model.language_model"
_BATCH_TOKENS = 2048
# Models that downsample, such as CANINE, fail on a sequence of two or three tokens.
_SAMPLE_TEXT = "a b c d e f"


class Embedder:
    """The frozen language model of a probe. It is loaded only when the cache lacks something."""

    def __init__(self, spec: ProbeSpec, context: Context) -> None:
        self.config, self.context = spec.model_keys, context
        self.max_length = spec.data_keys.max_length
        assert self.config.language_model
        self.path = self.config.language_model
        self._random_seed = spec.experiment.seed if self.config.control == "random_encoder" else None
        """The seed from which the weights are drawn, in place of the stored ones."""
        self._is_bf16 = context.build.base_dtype(self.config.dtype) == "bf16"
        self._has_embedded = False
        self._views_with_width: set[View] = set()

    def embed(self, examples: Stream) -> Column:
        """Returns the vectors of the texts, (texts, width), or of the pairs, (pairs, 2, width). It is a collective."""
        if not self._has_embedded and self.config.pooling == "cls":
            self._warn_if_causal()
        self._has_embedded = True
        context, identity, limit = self.context, self._identity, [self.max_length, self._ignores_tokenizer_limit]
        if self._random_seed is not None:
            identity = [identity, "random", self._random_seed]
        if self._is_bf16:
            identity = [identity, "bf16"]
        content = examples.content_digest(lambda example: example.texts)
        requested = View(layer=self.config.layer, pooling=self.config.pooling)
        others = self.config.also_cache if context.cache_folder and examples.key else []
        views = list(dict.fromkeys([requested, *others]))

        def key(view: View) -> list[Any]:
            return ["embeddings", content, identity, limit, view.layer, view.pooling]

        work = MapSpec(
            cache_keys=lambda: [[key(view), context.exact_platform] for view in views],
            encode=lambda chunk: self._compute(chunk, views),
            activity=f"Embedding {{}} texts with {self.path}",
            blocks=MODEL_BLOCKS,
            report=report_cut_texts,
        )
        return CachedMap(examples, work, context.cache).run(context.ranks)["vectors"]

    def tokenizer_alone(self) -> tuple[Any, int]:
        """Returns the tokenizer and the most tokens in a text, and loads no weights."""
        import transformers

        from train_entry.models.building import build_without_weights, load_tokenizer, max_length

        tokenizer = load_tokenizer(self._source, _KEY)
        model = build_without_weights(TransformerModel(), transformers.AutoModel, self._source, tokenizer)
        return tokenizer, max_length(model, tokenizer, self.max_length, self._ignores_tokenizer_limit)

    def width(self) -> int:
        """Returns the number of values in an embedding.

        It is for `Task.setup`, where the group is this process alone. With the width in the cache, it loads no model.
        """
        view = View(layer=self.config.layer)

        def measure() -> int:
            _, states = self._sample_states([_SAMPLE_TEXT], view)
            return states.shape[1]

        return int(self.context.cache.get_or_compute(self._width_key(view), measure))

    def files(self) -> list[Path]:
        """Returns the language model's files, which are saved with the probe unless the hub has them."""
        if self.path.on_hub:
            return []
        return [file for file in sorted(model_folder(self.path).glob("[!.]*")) if file.is_file()]

    @functools.cached_property
    def _identity(self) -> Any:
        return self.context.ranks.run_on_main(lambda: model_identity(self.path, self.context.revisions, _KEY))

    @functools.cached_property
    def _source(self) -> ModelSource:
        return source_of(self.path, self.context.revisions, _KEY)

    @functools.cached_property
    def _ignores_tokenizer_limit(self) -> bool:
        """Whether the tokenizer's limit is only where an earlier run cut its texts, below what the model takes."""
        if self.max_length or self.context.build.inherits_max_length or not self._source.card():
            return False
        hf_config = self._source.read_json()
        positions = hf_config.get("max_position_embeddings") or hf_config.get("n_positions") or 0
        limit = self._source.read_json("tokenizer_config.json").get("model_max_length", 0)
        return bool(limit < (positions if positions > 0 else DEFAULT_MAX_LENGTH))

    @functools.cached_property
    def _language_model(self) -> tuple[Any, Any, int]:
        """The encoder, its tokenizer, and the most tokens in a text."""
        # Imported here, so that a run whose embeddings are cached never waits for transformers.
        import transformers

        from train_entry.models.building import load_tokenizer, max_length, unloaded_weights
        from train_entry.models.rounding import load_for_inference

        source, rounded_on = self._source, self.context.device if self._is_bf16 else None
        tokenizer = load_tokenizer(source, _KEY)
        # Whether the model is loaded must not shift the random numbers that follow.
        with loading(_KEY, self.path), torch.random.fork_rng(devices=[]):
            model, loading_info = load_for_inference(source, transformers.AutoModel, rounded_on)
            if self._random_seed is not None:
                torch.default_generator.manual_seed(seed_for(self._random_seed, "random encoder"))
                model = type(model)(model.config)
        limit = max_length(model, tokenizer, self.max_length, self._ignores_tokenizer_limit)
        encoder = model.get_encoder() if model.config.is_encoder_decoder else model
        if missing := unloaded_weights(model, encoder, loading_info):
            raise InputError(
                f"{_KEY}: {self.path} has no weights for {listed(missing, 2)}, which would be random. "
                "Choose a model whose architecture transformers itself supports."
            )
        return encoder.eval().to(self.context.device), tokenizer, limit

    def _warn_if_causal(self) -> None:
        """Warns if the first token's state ignores the rest of the text. No config value says so for all models."""

        def is_causal() -> bool:
            tokens, states = self._sample_states(["a b", "a c"], View())
            first, second = tokens.ids.split(tokens.lengths.tolist())
            are_equal = torch.allclose(states[0], states[len(first)], atol=1e-6)
            return are_equal and not first.equal(second)

        if self.context.cache.get_or_compute(["is causal", self._identity], is_causal):
            log.warning(
                "model.pooling: cls reads the first token, and in %s that token sees none of the text after it. "
                "Set model.pooling to last or mean.",
                self.path,
            )

    def _width_key(self, view: View) -> list[Any]:
        return ["width", self._source.read_json(), view.layer]

    def _sample_states(self, texts: list[str], view: View) -> tuple[Tokens, Tensor]:
        """Returns the tokens of a few short texts, and their states in the view's layer, (tokens, width)."""
        _, tokenizer, _ = self._language_model
        table = Table([tokenize(tokenizer, texts, None, DEFAULT_MAX_LENGTH)])
        tokens = self.context.to_device(take_tokens(table, np.arange(len(texts))))
        return tokens, self._states(tokens, self._layers([view]))[0]

    def _states(self, tokens: Tokens, layers: list[int]) -> list[Tensor]:
        """Returns the tokens' states in each of the layers, (tokens, width), in fp32."""
        encoder, adaptations = self._language_model[0], self._adaptations
        with torch.no_grad(), self._autocast():
            return [states.float() for states in layer_states(encoder, tokens, layers, adaptations)]

    @functools.cached_property
    def _adaptations(self) -> Adaptations:
        from train_entry.models.kernels.modules import use_kernels  # these import transformers
        from train_entry.models.kernels.packing import prepare_for_inference
        from train_entry.models.trial import check_frozen_model, trial_tokens

        (encoder, tokenizer, limit), adaptations = self._language_model, Adaptations()
        tokens = trial_tokens(tokenizer, limit, self.context.device)
        deepest = max(self._layers(self._possible([View(layer=self.config.layer), *self.config.also_cache])))

        def deepest_states() -> Tensor:
            return layer_states(encoder, tokens, [deepest], adaptations)[0]

        use_kernels(encoder, adaptations.fast_path)
        with self._autocast():
            check_frozen_model(encoder, adaptations.fast_path, deepest_states, "the frozen encoder's states")
        prepare_for_inference(encoder, adaptations, torch.bfloat16 if self._is_bf16 else None)
        return adaptations

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        return autocast(self.context.device, torch.bfloat16) if self._is_bf16 else contextlib.nullcontext()

    def _possible(self, views: list[View]) -> list[View]:
        """Returns the first view, and those of the others whose layer the language model has."""
        depth = _depth(self._language_model[0])
        return [views[0], *(view for view in views[1:] if (view.layer or 0) <= depth)]

    def _layers(self, views: list[View]) -> list[int]:
        """Returns the number of each view's layer, and refuses one that the language model lacks."""
        depth = _depth(self._language_model[0])
        layers = [depth if view.layer is None else view.layer for view in views]
        if max(layers) > depth:
            raise InputError(f"model.layer: {self.path} has layers 0 to {depth}, and no layer {max(layers)}.")
        return layers

    def _compute(self, examples: list[RowExample], views: list[View]) -> list[Arrays | None]:
        """Returns a shard for each view, from one pass over the texts. Only the first view's layer must exist."""
        texts = [text for example in examples for text in example.texts]
        _, tokenizer, limit = self._language_model
        possible = self._possible(views)
        layers = self._layers(possible)
        table = Table([tokenized := tokenize(tokenizer, texts, None, limit)])
        batches = evaluation_batches(len(texts), table["ids"].lengths, None, _BATCH_TOKENS)
        parts: dict[View, list[np.ndarray]] = {view: [] for view in possible}
        for indices in batches:
            self.context.check_not_stopped()
            tokens = self.context.to_device(take_tokens(table, indices))
            for states, view in zip(self._states(tokens, layers), possible, strict=True):
                parts[view].append(_pool(states, tokens, view.pooling).cpu().numpy())
        for view in set(possible[1:]) - self._views_with_width:
            self.context.cache.get_or_compute(self._width_key(view), functools.partial(len, parts[view][0][0]))
            self._views_with_width.add(view)
        order, counts = np.argsort(np.concatenate(batches)), counts_of(tokenized)
        order = order if examples[0].pair is None else order.reshape(-1, 2)
        return [{"vectors": np.concatenate(parts[view])[order]} | counts if view in parts else None for view in views]


def _depth(encoder: Any) -> int:
    """Returns the number of layers that text passes through, also in a model that has a vision tower."""
    return int(getattr(encoder.config, "text_config", encoder.config).num_hidden_layers)


def _pool(states: Tensor, tokens: Tokens, pooling: str) -> Tensor:
    """Turns the tokens' states, (tokens, width), into one vector for each text, (texts, width)."""
    if pooling == "mean":
        return torch.stack([rows.mean(0) for rows in states.split(tokens.lengths.tolist())])
    return states[tokens.starts if pooling == "cls" else tokens.starts + tokens.lengths - 1]
