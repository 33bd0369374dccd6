"""Estimates the memory in which a transformer trains. This module imports no torch."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

from train_entry.config.experiment import Experiment
from train_entry.data.loads import Load
from train_entry.models.language.sizes import CPU_PASS_TOKENS, MOST_TRAINED_SHARE_FOR_PASSES, chunk_rows
from train_entry.runs.build_settings import BuildSettings

GIB = 1 << 30
_LIBRARIES = {"cpu": 0.5 * GIB, "cuda": 2.0 * GIB}
_CUDA_CONTEXT = 1.0 * GIB
_SUPERVISOR = 0.3 * GIB
# Freed blocks that the allocator keeps, and the gradients that are on their way through a layer.
_ACTIVATION_OVERHEAD = 1.25
# A model's own padded pass also keeps masks, and more copies of its queries and keys.
_PADDED_OVERHEAD = 1.2
# A score is kept after the softmax, and again after dropout, with dropout's mask.
_BYTES_PER_SCORE = 12
# 64 weights in 4 bits share a scale in 32.
_BYTES_IN_FOUR_BITS = 4.5 / 8


@dataclass(frozen=True)
class ModelSizes:
    """The sizes of a model that decide its memory, on one type of device."""

    device: str
    weights: int
    trained_weights: int
    """Those that get gradients. Under LoRA they come on top of `weights`."""
    linear_widths: int
    """The inputs and outputs of all linear layers but the head. An adapter has so many weights for each rank."""
    block_weights: int
    """The matrices of the largest block, which a sharded model gathers together."""
    weights_outside_blocks: int
    """All but the blocks' matrices. A sharded model has them whole throughout a step."""
    vocabulary: int
    hidden_size: int
    layers: int
    activations: int
    """The numbers that all the layers keep of one token for the backward pass."""
    scores: int
    """The numbers that one layer's attention keeps for each pair of tokens. A fused kernel keeps none."""
    stock_scores: int
    """The same in the model's own padded pass."""
    cached: int
    """The numbers in the KV cache for one token."""
    logit_share: float
    """The share of the tokens that get logits over the vocabulary."""
    group_padding: int
    """The most padded positions in one group of sequences."""
    is_packed: bool
    is_encoder_decoder: bool
    generates: bool
    quantizable_weights: int = 0
    """Those that `model.dtype: nf4` would hold in 4 bits."""
    four_bit_weights: int = 0
    """Those that are in 4 bits already, as in a base that was published so."""


@dataclass(frozen=True)
class Footprint:
    """A model's sizes and the settings of its training, from which the memory of a micro-batch's `Load` follows."""

    sizes: ModelSizes
    has_lora: bool
    frozen_bytes: int
    is_16_bit: bool
    optimizer_states: float
    is_exact: bool
    recomputed_layers: int
    """Where the memory decides, these are all: the run then needs no more, and uses what is spare."""
    shards: int
    """The processes that share one copy of the model, at the job's smallest size."""
    processes: int
    """The processes that share a host's memory."""
    is_stock: bool = False
    """Whether the fast paths are off, so that the model runs padded and computes all its logits."""
    four_bit_weights: int = 0
    """The frozen weights that are held in 4 bits. `frozen_bytes` is then the size to which they expand."""

    @classmethod
    def of(cls, experiment: Experiment, sizes: ModelSizes, build: BuildSettings, shards: int, processes: int) -> Self:
        """`build` has the run's precision."""
        train, keys = experiment.train, dict(experiment.model)
        four_bits = {None: sizes.four_bit_weights, "nf4": sizes.four_bit_weights or sizes.quantizable_weights}
        return cls(
            sizes=sizes,
            has_lora=bool(keys["lora"]),
            frozen_bytes=2 if keys["lora"] and build.base_dtype(keys["dtype"]) == "bf16" else 4,
            is_16_bit=build.precision != "fp32",
            optimizer_states=_optimizer_states(dict(experiment.optimizer), sizes, bool(keys["lora"])),
            is_exact=train.exact,
            recomputed_layers=train.recomputed_layers(sizes.layers),
            shards=shards,
            processes=processes,
            four_bit_weights=four_bits.get(keys["dtype"], 0) if keys["lora"] and shards == 1 else 0,
        )

    def parts(self, load: Load) -> dict[str, float]:
        """Returns the bytes of each part of a process's memory on its GPU, or on the host without one."""
        sizes, trained = self.sizes, self.sizes.trained_weights
        # Autocast keeps a 16-bit copy of each 32-bit weight for the backward pass.
        cast = self._plain_weights if self.shards == 1 else sizes.weights_outside_blocks
        casts = 2 * cast if self.is_16_bit and self.frozen_bytes == 4 else 0
        frozen = self.frozen_bytes * (self._plain_weights if self.has_lora else sizes.weights - trained)
        return {
            "weights": (4 * trained + frozen) / self.shards + casts + self._in_four_bits,
            "gradients": 4 * trained * self._gradient_copies / self.shards,
            "optimizer": 4 * trained * self.optimizer_states / self.shards,
            "activations": self.activations(load) + self._passing_gradients,
            **({"gathered": self._gathered} if self.shards > 1 else {}),
            "libraries": _CUDA_CONTEXT if self.sizes.device == "cuda" else _LIBRARIES["cpu"],
        }

    def on_device(self, load: Load) -> float:
        """Returns the bytes that one GPU must hold or, without GPUs, the host."""
        return sum(self.parts(load).values()) if self.sizes.device == "cuda" else self.on_host(load)

    def on_host(self, load: Load) -> float:
        """Returns the bytes of a pod's host memory, with the copy of a checkpoint or of the pod's pieces of one."""
        if self.sizes.device == "cpu":
            return self.processes * sum(self.parts(load).values()) + self.checkpoint + _SUPERVISOR
        # Each process loads the weights on the host before it moves them, all at once unless they are sharded.
        at_once = self._plain_weights if self.shards == 1 else self.sizes.weights_outside_blocks
        loading = self.processes * at_once * self.frozen_bytes
        return self.processes * _LIBRARIES["cuda"] + max(loading, self.checkpoint) + _SUPERVISOR

    @property
    def recomputes_all(self) -> bool:
        return self.recomputed_layers == self.sizes.layers

    @property
    def checkpoint(self) -> float:
        """The bytes of a checkpoint that one pod stores."""
        trained = self.sizes.trained_weights
        weights = trained if self.has_lora else self.sizes.weights
        return 4 * (weights + trained * self.optimizer_states) * min(1, self.processes / self.shards)

    def activations(self, load: Load) -> float:
        """Returns the bytes that grow with a micro-batch, at the peak of its forward and backward pass."""
        sizes = self.sizes
        is_small_adapter = sizes.trained_weights < MOST_TRAINED_SHARE_FOR_PASSES * sizes.weights
        is_decoder = sizes.generates and not sizes.is_encoder_decoder
        if self.sizes.device == "cpu" and is_small_adapter and is_decoder and not self.is_stock:
            load = load.at_most(max(CPU_PASS_TOKENS[2 if self.is_16_bit else 4], load.longest))
        # A sharded model pads a whole micro-batch as one group, unless it is exact.
        is_one_group = self.shards > 1 and not self.is_exact and not self._is_packed
        padded = load.padded(math.inf if is_one_group else sizes.group_padding)
        tokens = load.tokens if self._is_packed else padded.tokens
        layer = tokens * self._token_in_layer + padded.pairs * self._pair_in_layer
        # The kept layers are the last, and are freed before any is recomputed. The layer that is being differentiated
        # holds gradients as large as what it kept.
        whole_layers = max(1, sizes.layers - self.recomputed_layers)
        inputs = tokens * 4 * sizes.hidden_size * self.recomputed_layers
        return inputs + whole_layers * layer + layer / 2 + self._logits(tokens)

    def inference_bytes(self, longest: int) -> float:
        """Returns the bytes for each token of a pass without gradients, which holds one layer and the KV cache."""
        logits = self._logits(1) if self._has_whole_logits else 0
        return self._token_in_layer + longest * self._pair_in_layer + 4 * self.sizes.cached + logits

    @property
    def _plain_weights(self) -> int:
        return self.sizes.weights - self.four_bit_weights

    @property
    def _in_four_bits(self) -> float:
        """The bytes of the weights in 4 bits, and of the one block's worth that is expanded at a time."""
        expanded = min(self.four_bit_weights, self.sizes.block_weights)
        return _BYTES_IN_FOUR_BITS * self.four_bit_weights + self.frozen_bytes * expanded

    @property
    def _is_packed(self) -> bool:
        return self.sizes.is_packed and not self.is_stock

    @property
    def _has_whole_logits(self) -> bool:
        """Whether the logits cannot come in chunks. A decoder that is not packed may have a head of its own kind."""
        sizes = self.sizes
        return self.is_stock or not (sizes.generates and (sizes.is_packed or sizes.is_encoder_decoder))

    @property
    def _token_in_layer(self) -> float:
        number_bytes = 3 if self.is_16_bit else 4  # norms and residuals stay in 32 bits
        overhead = _ACTIVATION_OVERHEAD * (1 if self._is_packed else _PADDED_OVERHEAD)
        return self.sizes.activations / self.sizes.layers * number_bytes * overhead

    @property
    def _pair_in_layer(self) -> int:
        return _BYTES_PER_SCORE * (self.sizes.scores if self._is_packed else self.sizes.stock_scores)

    def _logits(self, tokens: float) -> float:
        sizes = self.sizes
        rows = tokens * (math.ceil(sizes.logit_share) if self.is_stock else sizes.logit_share)
        if self._has_whole_logits:
            return 3 * 4 * sizes.vocabulary * rows
        return 2 * 4 * sizes.vocabulary * min(rows, chunk_rows(sizes.vocabulary, self.sizes.device))

    @property
    def _gradient_copies(self) -> float:
        """An exact run also holds a group's sum of its own range and, unsharded, what it receives and that range."""
        if not self.is_exact:
            return 1
        return 2 if self.shards > 1 else 2 + min(1, 2 / self.processes)

    @property
    def _passing_gradients(self) -> float:
        """The bytes of the gradients of the embeddings and the head, before they are added to the step's."""
        copies = 3 if self.sizes.logit_share else 1
        return 0 if self.has_lora else copies * 4 * self.sizes.vocabulary * self.sizes.hidden_size

    @property
    def _gathered(self) -> float:
        """The bytes of the weights that a sharded model has whole at one time, and of their gradients."""
        block, rest = self.sizes.block_weights, self.sizes.weights_outside_blocks
        gathered_bytes = 2 if self.is_16_bit else self.frozen_bytes
        weights = 2 * block * gathered_bytes + rest * self.frozen_bytes  # one block is in use, and the next on its way
        if self.has_lora:
            return weights + 3 * 4 * self.sizes.trained_weights
        # A block's gradient is copied in 32 bits to be sent. An all-to-all receives as much, a reduce-scatter a piece.
        received = 1 / self.shards if self.sizes.device == "cuda" and not self.is_exact else 1
        return weights + block * (gathered_bytes + 4 + 4 * received) + 4 * rest


def in_gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB"


def _optimizer_states(keys: Mapping[str, Any], sizes: ModelSizes, has_lora: bool) -> float:
    """Returns how many numbers the optimizer keeps for each weight. One of the user's own is taken to be like Adam."""
    if keys["type"] == "muon":  # which keeps one for the blocks' matrices, and leaves the rest to AdamW
        return 1 if has_lora else 1 + min(1, sizes.weights_outside_blocks / max(1, sizes.trained_weights))
    always = {"sgd": 0, "adagrad": 1, "rmsprop": 1}.get(keys["type"], 2)
    return always + sum(bool(keys.get(name)) for name in ("momentum", "amsgrad", "centered"))
