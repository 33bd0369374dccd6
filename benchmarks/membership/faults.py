"""The time from each fault to the job's next step, and the pause for a newcomer."""

import contextlib
import itertools
import signal
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.membership.torchrun_job import TorchrunJob
from tests.support.jobs.local_job import LocalJob
from tests.support.processes import eventually

STEP_SECONDS = 0.2
ENDLESS = {"train": {"max_steps": 10**6}, "validation": {"every_steps": 200}, "checkpoint": {"every_steps": 100}}
_FIRST_GROUP_ID = 60_000
_PATIENCE_SECONDS = 90


class IsolatedJob(LocalJob):
    """Each node's processes have a Unix group of their own, by which a firewall rule can find their packets."""

    def process_options(self, node: int) -> dict[str, int]:
        return {"group": _FIRST_GROUP_ID + node}


class IsolatedTorchrunJob(IsolatedJob, TorchrunJob):
    pass


@contextlib.contextmanager
def cut_off(node: int) -> Iterator[None]:
    """Drops all that the node sends. It still reaches the run folder, which is on the disk."""
    chain = f"chain out {{ type filter hook output priority 0; meta skgid {_FIRST_GROUP_ID + node} drop; }}"
    subprocess.run(["nft", "--file=-"], input=f"table inet node{node} {{\n{chain}\n}}\n", text=True, check=True)
    try:
        yield
    finally:
        subprocess.run(["nft", "delete", "table", "inet", f"node{node}"], check=True)


@contextlib.contextmanager
def suffering(job: LocalJob, fault: str, node: int) -> Iterator[None]:
    """Applies a fault to a node, and afterwards lifts it or starts the pod's replacement."""
    pod = job.pods[node]
    if fault == "split":
        with cut_off(node):
            yield
    elif fault == "freeze":
        pod.send_to_all(signal.SIGSTOP)
        yield
        pod.send_to_all(signal.SIGCONT)
    else:
        pod.kill() if fault == "SIGKILL" else pod.process.terminate()
        yield
        pod.exit_code()
        job.start(node)


def _seconds_to_next_step(job: LocalJob, fault: str, node: int, nodes: int) -> float:
    """Up to the first step that is made by the other nodes alone."""
    started = time.monotonic()
    with suffering(job, fault, node):
        eventually(lambda: job.latest_size() == nodes - 1, _PATIENCE_SECONDS)
        return time.monotonic() - started


def next_step_after_each(folder: Path, repeats: int = 3) -> None:
    with IsolatedJob(folder, 3, ENDLESS, STEP_SECONDS, min_nodes=2, max_failures=1000) as job:
        job.start()
        for fault, role in itertools.product(("eviction", "SIGKILL", "freeze", "split"), ("leader", "follower")):
            seconds = []
            for _ in range(repeats):
                members = job.training().members
                seconds.append(_seconds_to_next_step(job, fault, members[0 if role == "leader" else -1].node, 3))
            print(f"{fault} of the {role}: {_spread(seconds)}", flush=True)


def the_same_for_torchrun(folder: Path, repeats: int = 1) -> None:
    cases = [("eviction", 2), ("SIGKILL", 2), ("freeze", 2), ("split", 2), ("SIGKILL", 0)]
    for index, ((fault, node), _) in enumerate(itertools.product(cases, range(repeats))):
        with IsolatedTorchrunJob(folder / str(index), 3, ENDLESS, STEP_SECONDS, min_nodes=2) as job:
            job.start()
            eventually(lambda job=job: job.latest_size() == 3)
            try:
                result = f"{_seconds_to_next_step(job, fault, node, 3):.1f} s"
            except AssertionError:
                result = f"no step within {_PATIENCE_SECONDS} s"
            print(f"torchrun, {fault} of node {node}: {result}", flush=True)


def pause_for_a_newcomer(folder: Path, repeats: int = 3) -> None:
    """The state is 100 MB of weights, and the newcomer copies a best model of the same size too."""
    values = ENDLESS | {"model": {"ballast_mb": 100}, "checkpoint": {}, "validation": {"every_steps": 10**5}}
    for has_best_model in (False, True):
        values["validation"] = (
            {"every_steps": 5, "metric": "age", "mode": "min"} if has_best_model else values["validation"]
        )
        with LocalJob(folder / str(has_best_model), 3, values, STEP_SECONDS, min_nodes=2, max_failures=1000) as job:
            job.start(0, 1)
            pauses = []
            for _ in range(repeats):
                job.training(0, 1)
                job.start(2)
                step, stepped_at = job.step(), time.monotonic()
                while job.latest_size() < 3:
                    eventually(lambda step=step: job.step() > step)
                    gap, step, stepped_at = time.monotonic() - stepped_at, job.step(), time.monotonic()
                pauses.append(gap - STEP_SECONDS)
                job.pods[2].kill()
            print(f"pause, {'with' if has_best_model else 'without'} a best model: {_spread(pauses)}", flush=True)


def _spread(seconds: list[float]) -> str:
    return f"{statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})"
