"""`validate` estimates an elastic job's speed and a process's memory, and says what to change if that is too much."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from launcher.manifests.pod import quantity_bytes
from train_entry.config.cluster import QUANTITY
from train_entry.config.experiment import Experiment
from train_entry.config.optimization import OPTIMIZERS
from train_entry.console import log, quietly
from train_entry.errors import InputError, PodtrainError, first_line
from train_entry.models.config import TransformerModel
from train_entry.models.language.sizes import CPU_PASS_TOKENS, MOST_TRAINED_SHARE_FOR_PASSES, ModelSizes, chunk_rows
from train_entry.runs.build_settings import BuildSettings
from train_entry.tasks.language.keys import GenerativeModel

_GIB = 1 << 30
_LIBRARIES = {"cpu": 0.5 * _GIB, "cuda": 2.0 * _GIB}
_CUDA_CONTEXT = 1.0 * _GIB
_SUPERVISOR = 0.3 * _GIB
# Freed blocks that the allocator keeps, and the gradients that are on their way through a layer.
_ACTIVATION_OVERHEAD = 1.25


@dataclass(frozen=True)
class Setup:
    """The model's sizes and the training settings from which memory is estimated."""

    sizes: ModelSizes
    device: str
    has_lora: bool
    frozen_bytes: int
    activation_bytes: int
    optimizer_states: int
    is_exact: bool
    recomputes: bool
    batch_size: int | None
    max_tokens: int | None
    micro_batches: int
    mean_length: float
    longest: int
    shards: int
    """The processes that share one copy of the model, at the job's smallest size."""
    wider_shardings: Mapping[str, int]
    """Each value of `train.shard` that would spread a copy over more processes, with their number."""

    @property
    def tokens(self) -> int:
        """The tokens of a large micro-batch: the longest example, and others that are a fifth above the mean."""
        if self.batch_size is None:
            return max(self.longest, math.ceil((self.max_tokens or 0) / self.micro_batches))
        others = math.ceil(self.batch_size / self.micro_batches) - 1
        return self.longest + round(others * min(1.2 * self.mean_length, self.longest))

    def process(self) -> dict[str, float]:
        """Returns the bytes of each part of a process's memory on its GPU, or on the host without one."""
        sizes, tokens, trained = self.sizes, self.tokens, self._trained
        is_small_adapter = trained < MOST_TRAINED_SHARE_FOR_PASSES * sizes.weights
        if self.device == "cpu" and is_small_adapter and not sizes.is_encoder_decoder:
            tokens = min(tokens, max(CPU_PASS_TOKENS, self.longest))
        per_token = sizes.activations * self.activation_bytes * _ACTIVATION_OVERHEAD
        if self.recomputes:
            per_token = per_token / sizes.layers + 4 * sizes.hidden_size * sizes.layers
        logits = 2 * 4 * sizes.vocabulary * min(tokens, chunk_rows(sizes.vocabulary, self.device))
        head_gradients = 0 if self.has_lora else 3 * 4 * sizes.vocabulary * sizes.hidden_size
        # Autocast keeps a 16-bit copy of each 32-bit weight for the backward pass.
        cast = sizes.weights if self.shards == 1 else sizes.weights_outside_blocks
        casts = 2 * (cast if self.activation_bytes < self.frozen_bytes else 0)
        frozen = self.frozen_bytes * sizes.weights if self.has_lora else 0
        return {
            "weights": (4 * trained + frozen) / self.shards + casts,
            "gradients": 4 * trained * (2 if self.is_exact and self.shards == 1 else 1) / self.shards,
            "optimizer": 4 * trained * self.optimizer_states / self.shards,
            "activations": tokens * per_token + logits + head_gradients,
            **({"gathered": self._gathered} if self.shards > 1 else {}),
            "libraries": _CUDA_CONTEXT if self.device == "cuda" else _LIBRARIES["cpu"],
        }

    def pod(self, processes: int) -> float:
        """Returns the bytes of a pod's host memory, with the copy of a checkpoint or of the pod's pieces of one."""
        checkpoint = 4 * self._trained * (1 + self.optimizer_states) * min(1, processes / self.shards)
        if self.device == "cpu":
            return processes * sum(self.process().values()) + checkpoint + _SUPERVISOR
        # Each process loads the weights on the host before it moves them, all at once unless they are sharded.
        at_once = self.sizes.weights if self.shards == 1 else self.sizes.weights_outside_blocks
        loading = processes * at_once * self.frozen_bytes
        return processes * _LIBRARIES["cuda"] + max(loading, checkpoint) + _SUPERVISOR

    @property
    def _gathered(self) -> float:
        """The bytes of the weights that a sharded model has whole at one time, and of their gradients."""
        block, rest = self.sizes.block_weights, self.sizes.weights_outside_blocks
        adapter = self.sizes.adapter_weights if self.has_lora else 0
        # One block is in use, and the next is on its way through a buffer.
        weights = 3 * block * (self.frozen_bytes if self.activation_bytes == 4 else 2) + rest * self.frozen_bytes
        # A gradient is copied to be sent, and as much is received.
        return weights + 4 * (3 * adapter if self.has_lora else 3 * block + rest)

    @property
    def _trained(self) -> int:
        return self.sizes.adapter_weights if self.has_lora else self.sizes.weights


@dataclass(frozen=True)
class Estimate:
    """The memory of a setup, with advice for each limit that it exceeds."""

    setup: Setup
    processes: int
    knows_lengths: bool
    advice: list[str]

    def as_json(self) -> dict[str, Any]:
        parts = {name: round(size) for name, size in self.setup.process().items()}
        totals = {"process": sum(parts.values()), "pod": round(self.setup.pod(self.processes))}
        return {
            "device": self.setup.device,
            "tokens": self.setup.tokens,
            "parts": parts,
            "advice": self.advice,
        } | totals

    def in_words(self) -> list[tuple[str, str]]:
        parts = self.setup.process()
        listing = ", ".join(f"{name} {size / _GIB:.1f}" for name, size in parts.items())
        place = "on its GPU" if self.setup.device == "cuda" else "on CPU"
        basis = "" if self.knows_lengths else ", if every example is at the length limit (--data measures them)"
        return [
            ("a process", f"needs about {_in_gib(sum(parts.values()))} {place}: {listing}"),
            ("a pod", f"needs about {_in_gib(self.setup.pod(self.processes))} of host memory"),
            ("a micro-batch", f"has up to {self.setup.tokens:,} tokens{basis}"),
        ]


def speed_by_size(experiment: Experiment) -> dict[int, float]:
    """Returns an elastic job's share of its full speed at each number of nodes, from its busiest process's load."""
    cluster = experiment.cluster_config
    if not cluster.is_elastic:
        return {}
    count, sizes = _micro_batches(experiment), range(cluster.fewest_nodes, cluster.nodes + 1)
    loads = {nodes: math.ceil(count / (nodes * cluster.procs)) for nodes in sizes}
    return {nodes: loads[cluster.nodes] / load for nodes, load in loads.items()}


def estimate_memory(experiment: Experiment, facts: Mapping[str, Any], gpu_memory: str | None) -> Estimate | None:
    """Returns the estimate for a language model, or for a transformer that has LoRA or is sharded.

    `facts` describe the training data, if it was read.
    """
    if gpu_memory and not QUANTITY.fullmatch(gpu_memory):
        raise InputError("--gpu-memory: expected an amount with a Kubernetes unit, as 24Gi or 80Gi.")
    model, is_sharded = experiment.model, experiment.train.shard != "none"
    is_large = isinstance(model, TransformerModel) and (model.lora or is_sharded)
    if not (is_large or isinstance(model, GenerativeModel)):
        if gpu_memory:
            raise InputError(
                "--gpu-memory: memory is estimated for causal_lm, seq2seq, and transformers with model.lora or "
                "train.shard."
            )
        return None
    if (sizes := _measure_model(experiment)) is None:
        return None
    cluster, setup = experiment.cluster_config, setup_of(experiment, sizes, facts, has_gpu=bool(gpu_memory))
    advice = []
    if gpu_memory:
        advice += advice_for(setup, lambda each: sum(each.process().values()), gpu_memory, "--gpu-memory")
    if cluster.memory:
        advice += advice_for(setup, lambda each: each.pod(cluster.procs), cluster.memory, "cluster.memory")
    return Estimate(setup, cluster.procs, "longest" in facts, advice)


def setup_of(experiment: Experiment, sizes: ModelSizes, facts: Mapping[str, Any], has_gpu: bool = False) -> Setup:
    train, cluster, keys = experiment.train, experiment.cluster_config, dict(experiment.model)
    mean_length, longest = float(sizes.longest_example), sizes.longest_example
    if facts.get("tokens"):
        # An encoder-decoder's targets are counted apart, and are taken to vary as its sources do.
        with_targets = 1 + facts.get("target_tokens", 0) / facts["tokens"] if sizes.is_encoder_decoder else 1
        longest = min(longest, round(facts["longest"] * with_targets))
        mean_length = min(longest, facts["tokens"] / facts["rows"] * with_targets)
    device = "cuda" if has_gpu or cluster.asks_for_gpus or "cuda" in str(train.device) else "cpu"
    build = BuildSettings().with_precision(train.precision, has_bf16=device == "cuda")
    is_bf16 = bool(keys.get("lora")) and build.base_dtype(keys.get("dtype")) == "bf16"
    shards = {"none": 1, "node": cluster.procs, "all": cluster.procs * cluster.fewest_nodes}
    can_shard = experiment.optimizer.type in OPTIMIZERS
    return Setup(
        sizes=sizes,
        device=device,
        has_lora=bool(keys.get("lora")),
        frozen_bytes=2 if is_bf16 else 4,
        activation_bytes=4 if build.precision == "fp32" else 3,  # norms and residuals stay in 32 bits
        optimizer_states=_optimizer_states(dict(experiment.optimizer)),
        is_exact=train.exact,
        recomputes=train.gradient_checkpointing,
        batch_size=train.batch_size,
        max_tokens=train.max_tokens,
        micro_batches=_micro_batches(experiment),
        mean_length=mean_length,
        longest=longest,
        shards=shards[train.shard],
        wider_shardings={name: count for name, count in shards.items() if can_shard and count > shards[train.shard]},
    )


def advice_for(setup: Setup, need: Callable[[Setup], float], limit: str, key: str) -> list[str]:
    """Returns nothing if the setup fits in `limit`, and otherwise the mildest changes with which it would."""
    available = quantity_bytes(limit)
    if need(setup) <= available:
        return []
    problem = f"{key} is {limit}, and training needs about {_in_gib(need(setup))}."
    larger = f"Raise {key}" if key.startswith("cluster") else "Choose a larger GPU"
    for changes, changed in _remedies(setup):
        if need(changed) <= available:
            settings = " and ".join(f"`{name}: {value}`" for name, value in changes.items())
            return [f"{problem} {larger}, or set {settings}, which needs about {_in_gib(need(changed))}."]
    return [
        f"{problem} {larger}, set train.shard over more processes, lower data.max_length, or train a smaller model."
    ]


def _remedies(setup: Setup) -> Iterator[tuple[dict[str, object], Setup]]:
    """Yields ever stronger changes. Those that leave the trained model as it is come first."""
    stages: list[tuple[dict[str, object], Setup]] = [({}, setup)]
    if not setup.has_lora:
        stages.append(({"model.lora": "{rank: 8}"}, replace(setup, has_lora=True)))
    if setup.frozen_bytes > 2:
        stages.append((stages[-1][0] | {"model.dtype": "bf16"}, replace(stages[-1][1], frozen_bytes=2)))
    most = setup.batch_size or math.ceil((setup.max_tokens or 0) / setup.longest)
    stages = [
        (changes | ({"train.shard": name} if name else {}), replace(stage, shards=count))
        for changes, stage in stages
        for name, count in [("", setup.shards), *setup.wider_shardings.items()]
    ]
    for changes, stage in stages:
        for recomputes in dict.fromkeys((setup.recomputes, True)):
            recompute: dict[str, object] = (
                {"train.gradient_checkpointing": "true"} if recomputes != setup.recomputes else {}
            )
            yield changes | recompute, replace(stage, recomputes=recomputes)
            count = setup.micro_batches
            while count < most:
                count = min(2 * count, most)
                split = replace(stage, recomputes=recomputes, micro_batches=count)
                yield changes | recompute | {"train.micro_batches": count}, split


def _micro_batches(experiment: Experiment) -> int:
    from train_entry.data.plan import default_micro_batches  # which imports numpy

    return experiment.train.micro_batches or default_micro_batches(experiment, experiment.cluster_config.world_size)


def _optimizer_states(keys: Mapping[str, Any]) -> int:
    """Returns how many numbers the optimizer keeps for each weight. One of the user's own is taken to be like Adam."""
    always = {"sgd": 0, "adagrad": 1, "rmsprop": 1}.get(keys["type"], 2)
    return always + sum(bool(keys.get(name)) for name in ("momentum", "amsgrad", "centered"))


def _measure_model(experiment: Experiment) -> ModelSizes | None:
    """Returns the model's sizes. A model that cannot be reached from here may still be within the pods' reach."""
    from train_entry.commands.checks import measure  # which imports torch

    try:
        with quietly():
            return measure(experiment)
    except Exception as error:  # an experiment is valid without its estimate
        log.warning("Memory is not estimated: %s", error if isinstance(error, PodtrainError) else first_line(error))
        return None


def _in_gib(size: float) -> str:
    return f"{size / _GIB:,.1f} GiB"
