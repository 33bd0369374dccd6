"""`validate` estimates the memory of a process and a pod, with the micro-batches that the run will choose."""

from __future__ import annotations

from dataclasses import dataclass, replace
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np

from launcher.actions.runs.gpus import occupied_processes
from launcher.manifests.pod import quantity_bytes
from train_entry.config.cluster import QUANTITY
from train_entry.config.experiment import Experiment
from train_entry.console import log, quietly
from train_entry.data.loads import Load, PlanLoads
from train_entry.data.plan import BatchPlan, default_micro_batches
from train_entry.errors import InputError, PodtrainError, first_line
from train_entry.models.config import TransformerModel
from train_entry.models.memory.cutting import fitting_micro_batches
from train_entry.models.memory.footprint import GIB, Footprint, in_gib
from train_entry.models.quantized.methods import UnsupportedQuantization
from train_entry.tasks.language.keys import GenerativeModel

if TYPE_CHECKING:
    from train_entry.commands.checks import Machine, MeasuredModel


@dataclass(frozen=True)
class Estimate:
    """The memory in which an experiment trains on machines of one kind."""

    experiment: Experiment
    model: MeasuredModel
    machine: Machine
    loads: PlanLoads
    knows_lengths: bool

    @property
    def processes(self) -> int:
        """The processes of a pod or, for an experiment without a `cluster`, of a local run."""
        cluster = self.experiment.cluster
        return cluster.procs if cluster else occupied_processes(self.experiment.train, max(1, self.machine.gpus))

    @cached_property
    def footprint(self) -> Footprint:
        experiment, processes = self.experiment, self.processes
        shards = {"none": 1, "node": processes, "all": processes * experiment.cluster_config.fewest_nodes}
        build = self.machine.build_for(experiment)
        return Footprint.of(experiment, self.model.sizes, build, shards[experiment.train.shard], processes)

    @cached_property
    def fitting_count(self) -> int:
        """The micro-batches of a run that sets no number."""
        processes = self.processes * self.experiment.cluster_config.nodes
        least, memory = default_micro_batches(self.experiment, processes), self.machine.memory
        return fitting_micro_batches(self.footprint, self.loads, memory, least, processes) if memory else least

    @property
    def micro_batches(self) -> int:
        return self.experiment.train.micro_batches or self.fitting_count

    @cached_property
    def load(self) -> Load:
        return self.loads.heaviest(self.micro_batches)

    def as_json(self) -> dict[str, Any]:
        parts = {name: round(size) for name, size in self.footprint.parts(self.load).items()}
        return {
            "device": self.model.sizes.device,
            "micro_batches": self.micro_batches,
            "tokens": self.load.tokens,
            "parts": parts,
            "process": sum(parts.values()),
            "pod": round(self.footprint.on_host(self.load)),
        }

    def in_words(self) -> list[tuple[str, str]]:
        parts = self.footprint.parts(self.load)
        listing = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items())
        place = "on its GPU" if self.machine.gpus else "on CPU"
        count = f"has {self.micro_batches:,} micro-batch{'es' if self.micro_batches > 1 else ''}"
        if not self.experiment.train.micro_batches:
            memory = self.machine.memory
            count += (
                f", chosen for {in_gib(memory)}" if memory else ", or more on a GPU that is too small (--gpu-memory)"
            )
        basis = "" if self.knows_lengths else ", if every example is at the length limit (--data measures them)"
        return [
            ("a step", count),
            ("a micro-batch", f"has up to {self.load.tokens:,} tokens{basis}"),
            ("a process", f"needs about {in_gib(sum(parts.values()))} {place}: {listing}"),
            ("a pod", f"needs about {in_gib(self.footprint.on_host(self.load))} of host memory"),
        ]


def estimate_memory(experiment: Experiment, lengths: np.ndarray | None, gpu_memory: str | None) -> Estimate | None:
    """Returns the estimate for a transformer, unless nothing suggests that it is worth the wait for torch.

    `lengths` are those of the training examples, if the data was read.
    """
    if gpu_memory and not QUANTITY.fullmatch(gpu_memory):
        raise InputError("--gpu-memory: expected an amount with a Kubernetes unit, as 24Gi or 80Gi.")
    if not isinstance(keys := experiment.model, TransformerModel):
        if gpu_memory:
            raise InputError("--gpu-memory: memory is estimated only for tasks that train a transformers model.")
        return None
    is_large = isinstance(keys, GenerativeModel) or keys.lora or experiment.train.shard != "none"
    is_asked_for = lengths is not None or experiment.cluster_config.asks_for_gpus
    if not (gpu_memory or is_large or (is_asked_for and not experiment.has_own_task)):
        return None
    from train_entry.commands.checks import measure  # which imports torch

    machine = _machine_for(experiment, gpu_memory)
    try:
        with quietly():
            model = measure(experiment, machine)
    except UnsupportedQuantization:
        raise
    except Exception as error:  # a model that cannot be reached from here may still be within the pods' reach
        log.warning("Memory is not estimated: %s", error if isinstance(error, PodtrainError) else first_line(error))
        return None
    train, knows_lengths = experiment.train, lengths is not None
    if lengths is None:
        longest = min(model.longest_example, train.max_tokens or model.longest_example)
        lengths = np.full(train.batch_size or (train.max_tokens or 0) // longest, longest)
    loads = PlanLoads(BatchPlan(train, experiment.seed, len(lengths), lengths))
    return Estimate(experiment, model, machine, loads, knows_lengths)


def _machine_for(experiment: Experiment, gpu_memory: str | None) -> Machine:
    """Returns the pod that the experiment asks for, whose GPUs are taken to have bf16, or else this machine."""
    from train_entry.commands.checks import Machine, this_machine

    cluster, device = experiment.cluster_config, experiment.train.device
    if gpu_memory or (cluster.asks_for_gpus and device != "cpu"):
        return Machine(cluster.procs, quantity_bytes(gpu_memory) if gpu_memory else None, has_bf16=True)
    if cluster.memory and "cuda" not in str(device):
        return Machine(0, quantity_bytes(cluster.memory), has_bf16=False)
    local = this_machine(experiment)
    return replace(local, gpus=1, memory=None, has_bf16=True) if "cuda" in str(device) and not local.gpus else local
