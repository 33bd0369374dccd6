"""`validate` warns of memory that is too small, and names the mildest keys with which training would fit."""

import bisect
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from launcher.actions.checking.memory import Estimate
from launcher.manifests.pod import quantity_bytes
from train_entry.models.config import Lora
from train_entry.models.memory.footprint import in_gib

Changes = dict[str, Any]
"""New values, by their dotted keys."""

_MOST_GROWTH = 8
"""By what factor a job may be advised to grow."""


def memory_warnings(estimate: Estimate, gpu_memory: str | None) -> list[str]:
    """Returns a warning for each of `--gpu-memory` and `cluster.memory` that training does not fit in."""
    limits: list[tuple[str, str | None, Callable[[Estimate], float]]] = [
        ("--gpu-memory", gpu_memory, lambda each: each.footprint.on_device(each.load)),
        ("cluster.memory", estimate.experiment.cluster_config.memory, lambda each: each.footprint.on_host(each.load)),
    ]
    return [
        _warning(estimate, key, limit, need)
        for key, limit, need in limits
        if limit and need(estimate) > quantity_bytes(limit)
    ]


def _warning(estimate: Estimate, key: str, limit: str, need: Callable[[Estimate], float]) -> str:
    def fits(changes: Changes) -> bool:
        return need(_changed(estimate, changes)) <= quantity_bytes(limit)

    problem = f"{key} is {limit}, and training needs about {in_gib(need(estimate))}."
    larger = f"raise {key}" if key.startswith("cluster") else "choose a larger GPU"
    if not (changes := next(filter(fits, _remedies(estimate, fits)), None)):
        return f"{problem} Lower data.max_length, train a smaller model, or {larger}."
    values = {
        name: f"{{rank: {value.rank}}}" if name == "model.lora" else str(value).lower()
        for name, value in changes.items()
    }
    settings = " and ".join(f"`{name}: {value}`" for name, value in values.items())
    verb = "Add nodes: set" if "cluster.nodes" in changes or "cluster.min_nodes" in changes else "Set"
    after = in_gib(need(_changed(estimate, changes)))
    return f"{problem} {verb} {settings}, which needs about {after}. Or {larger}."


def _remedies(estimate: Estimate, fits: Callable[[Changes], bool]) -> Iterator[Changes]:
    """Yields ever stronger changes. All that leave the trained model as it is, such as more nodes, come first."""
    experiment, footprint = estimate.experiment, estimate.footprint
    models: list[Changes] = [{}] if footprint.has_lora else [{}, {"model.lora": Lora()}]
    is_32_bit = _changed(estimate, models[-1]).footprint.frozen_bytes > 2 and not footprint.four_bit_weights
    if is_32_bit and experiment.train.precision != "fp16":
        models.append(models[-1] | {"model.dtype": "bf16"})
    is_sharded = experiment.train.shard != "none"
    in_four_bits = models[-1] | {"model.dtype": "nf4"} | ({"train.shard": "none"} if is_sharded else {})
    recompute = {} if footprint.recomputes_all else {"train.gradient_checkpointing": True}
    can_shard = experiment.optimizer.can_shard and not footprint.four_bit_weights
    shardings = [{"train.shard": name} for name in ("node", "all") if can_shard]
    wider = [each for each in shardings if _changed(estimate, each).footprint.shards > footprint.shards]
    for model in models:
        for sharding in [{}, *wider]:
            yield _with_count(estimate, model | sharding)
            yield _with_count(estimate, model | sharding | recompute)
        if can_shard and experiment.cluster:
            yield _with_more_nodes(estimate, model | recompute, fits)
    if not footprint.four_bit_weights:
        yield _with_count(estimate, in_four_bits)
        yield _with_count(estimate, in_four_bits | recompute)


def _with_more_nodes(estimate: Estimate, changes: Changes, fits: Callable[[Changes], bool]) -> Changes:
    """Adds the fewest nodes over which a sharded model fits, or else the most that are advised."""
    cluster = estimate.experiment.cluster_config
    sharding = {} if estimate.experiment.train.shard == "all" else {"train.shard": "all"}

    def on(nodes: int) -> Changes:
        size = {"cluster.nodes": nodes} if nodes > cluster.nodes else {}
        fewest = {"cluster.min_nodes": nodes} if cluster.min_nodes else {}
        return _with_count(estimate, size | fewest | sharding | changes)

    sizes = range(cluster.fewest_nodes + 1, _MOST_GROWTH * cluster.nodes)
    return on(sizes.start + bisect.bisect_left(sizes, True, key=lambda nodes: fits(on(nodes))))


def _with_count(estimate: Estimate, changes: Changes) -> Changes:
    """Adds the micro-batches that the changed experiment needs, if it sets too few."""
    given, needed = estimate.experiment.train.micro_batches, _changed(estimate, changes).fitting_count
    return changes | {"train.micro_batches": needed} if given and given < needed else changes


def _changed(estimate: Estimate, changes: Changes) -> Estimate:
    experiment, model = estimate.experiment, estimate.model
    for key, value in changes.items():
        section, name = key.split(".")
        experiment = experiment.model_copy(
            update={section: getattr(experiment, section).model_copy(update={name: value})}
        )
    if lora := changes.get("model.lora"):
        model = replace(model, sizes=replace(model.sizes, trained_weights=lora.rank * model.sizes.linear_widths))
    return replace(estimate, experiment=experiment, model=model)
