"""Draws the README's picture: a small BERT trains in three real pods, while one is killed and another is evicted.

Usage: python -m tests.cluster.sandbox python -m benchmarks.lost_pods_picture docs/lost-pods.png
"""

import contextlib
import os
import re
import sys
import time
from datetime import datetime

import numpy as np

from launcher.actions.runs.plotting import figure_for
from launcher.cluster.client import Rejected
from launcher.manifests.resources import POD
from tests.cluster.harness.bench import Bench, Job, bench_of_environment
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.pretrained import download
from tests.support.shared import shared_path
from train_entry.storage import Location

NODES, STEPS, STEPS_BETWEEN_FAULTS = 3, 900, 80


class StepTimes:
    """When each step was printed, from the pods' logs, which go away with an evicted pod."""

    def __init__(self, job: Job) -> None:
        self.by_step: dict[int, float] = {}
        self._job = job

    def last_step(self) -> int:
        cluster = self._job.bench.cluster
        for pod in self._job.pods().values():
            query = {"container": pod.container, "timestamps": "true", "sinceSeconds": "20"}
            with contextlib.suppress(Rejected):  # it has not started, or has just gone
                text = cluster.send("GET", f"{cluster.path(POD, pod.name)}/log", query=query).decode()
                for stamp, step in re.findall(r"^(\S+) step (\d+)/", text, re.MULTILINE):
                    self.by_step.setdefault(int(step), datetime.fromisoformat(stamp).timestamp())
        return max(self.by_step, default=0)


def train_through_faults(job: Job) -> tuple[dict[int, float], dict[str, float]]:
    """Returns the time of each step, and of each fault."""
    times, faults, last_group = StepTimes(job), {}, 0

    def has_trained_at_full_size() -> bool:
        step, group = times.last_step(), job.run.groups.newest()
        is_whole = group and group.number > last_group and len(group.members) == NODES
        return bool(is_whole and step > max(0, group.position // 2) + STEPS_BETWEEN_FAULTS)

    job.submit().finish()
    for name, fault in {
        "the leading pod is killed": lambda leader: job.processes(leader)[0].kill(),
        "another pod is evicted": lambda leader: job.evict(job.pods()[(leader + 1) % NODES]),
    }.items():
        eventually(has_trained_at_full_size, "all pods to train", pause=1)
        group = job.run.groups.newest()
        last_group, faults[name] = group.number, time.time()
        fault(group.leader.node)
    eventually(lambda: times.last_step() == STEPS, "the last step", 600, pause=1)
    job.ending()
    return times.by_step, faults


def draw(job: Job, times: dict[int, float], faults: dict[str, float], file: Location) -> None:
    rows = [row for row in job.run.history() if row["split"] == "train"]
    assert [row["step"] for row in rows] == list(range(1, STEPS + 1)), "a step was lost"
    rows, start = [row for row in rows if row["step"] in times], min(times.values())
    seconds = [times[row["step"]] - start for row in rows]
    with figure_for(file, (8, 2.9)) as figure:
        loss, pods = figure.subplots(2, sharex=True, height_ratios=(3, 1))
        loss.plot(seconds, [row["loss"] for row in rows], ".", markersize=2)
        loss.set(ylabel="loss of each step", ylim=(0, 5.2))
        pods.fill_between(seconds, [row["processes"] for row in rows], step="pre", color="C2", alpha=0.5, linewidth=0)
        pods.set(xlabel="seconds", ylabel="pods", yticks=range(NODES + 1), ylim=(0, NODES + 0.3))
        for name, moment in faults.items():
            loss.annotate(name, (moment - start, 4.7), (4, 0), textcoords="offset points", color="C3")
            for axes in (loss, pods):
                axes.axvline(moment - start, color="C3", linewidth=1)
    print(f"The longest pause between two steps: {np.diff(seconds).max():.1f} s. Best: {job.run.status().best}.")


def main(bench: Bench, file: Location) -> None:
    tables = {key: shared_path(f"data/banking77/{name}.csv") for key, name in (("train", "train"), ("val", "test"))}
    values = {
        "task": "classification",
        "model": {"pretrained": download()},
        "data": tables | {"text": "text", "label": "category"},
        "train": {"max_steps": STEPS, "batch_size": 32, "micro_batches": 6, "clip_norm": 1.0},
        "optimizer": {"type": "adamw", "lr": 1e-3},
        "schedule": {"type": "linear", "warmup_fraction": 0.1},
        "validation": {"metric": "accuracy", "every_steps": STEPS},
        "logging": {"every_steps": 1},
    }
    job = bench.job("lost-pods", values, kind="job", nodes=NODES, min_nodes=NODES - 1)
    draw(job, *train_through_faults(job), file)


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # the cluster has no route out
    with bench_of_environment() as opened:
        main(opened, Location.parse(sys.argv[1]))
