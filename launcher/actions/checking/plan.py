"""`validate` checks the plan of a run: its micro-batches, its memory, its disk, its grace period and its GPUs' load."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from launcher.actions.checking.memory import Estimate, estimate_memory
from launcher.actions.checking.remedies import memory_warnings
from launcher.actions.checking.speed import idle_warnings, speed_by_size
from launcher.actions.checking.storing import disk_warnings, grace_warnings
from train_entry.config.experiment import Experiment
from train_entry.data.plan import default_micro_batches


@dataclass(frozen=True)
class CheckedPlan:
    """What `validate` has to say about a run before it starts."""

    speeds: dict[int, float]
    estimate: Estimate | None
    memory_warnings: list[str]
    other_warnings: list[str]

    @property
    def warnings(self) -> list[str]:
        return self.memory_warnings + self.other_warnings

    def as_json(self) -> dict[str, Any]:
        memory = {"memory": self.estimate.as_json() | {"advice": self.memory_warnings}} if self.estimate else {}
        return ({"speed": self.speeds} if self.speeds else {}) | memory | {"warnings": self.warnings}


def check_plan(
    experiment: Experiment, splits: Mapping[str, Any], lengths: np.ndarray | None, gpu_memory: str | None
) -> CheckedPlan:
    """`splits` and `lengths` are those of `describe_data`, if the data was read."""
    train, estimate = experiment.train, estimate_memory(experiment, lengths, gpu_memory)
    count = train.micro_batches or default_micro_batches(experiment, experiment.cluster_config.world_size)
    usual_batch, of_memory, of_storing = train.batch_size, [], []
    if train.max_tokens and lengths is not None:
        usual_batch = int(train.max_tokens / lengths.mean())
    if estimate:
        count, of_memory = estimate.micro_batches, memory_warnings(estimate, gpu_memory)
        tokens = sum(facts.get("tokens", 0) for facts in splits.values())
        of_storing = disk_warnings(estimate, tokens) + grace_warnings(estimate)
    idle = idle_warnings(experiment, count, usual_batch)
    return CheckedPlan(speed_by_size(experiment, count), estimate, of_memory, of_storing + idle)
