"""A cheap job that trains slowly, and the faults that can befall its pods."""

import contextlib
import random
import re
import shutil
from pathlib import Path

import psutil

from launcher import submit
from launcher.cluster.client import Rejected
from launcher.cluster.pods import PodState
from launcher.manifests.resources import POD, Resource
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.polling import eventually
from train_entry import pod_contract as contract
from train_entry.runs.attempts import Attempt
from train_entry.runs.history import PIECE
from train_entry.storage import Location

CONFIG_MAP = Resource("v1", "ConfigMap", "configmaps")
CHECKPOINT_STEPS = 12
PATIENCE_SECONDS = 300

_FINALIZER = "podtrain.test/exit-code"


def numbers(table: Location, rows: int = 200, last_line: str = "") -> dict:
    """Writes a table, and returns a probe on it with dropout, which starts without transformers."""
    generator = random.Random(0)
    points = [(generator.random(), generator.random()) for _ in range(rows)]
    table.write("a,b,y\n" + "".join(f"{a:.3f},{b:.3f},{a * b:.3f}\n" for a, b in points) + last_line)
    return {
        "task": "probe",
        "model": {"type": "double_linear", "dim_hidden": 8, "dropout": 0.1},
        "data": {"train": table.url, "features": ["a", "b"], "targets": "y"},
        "train": {"max_steps": 400, "batch_size": 48},
        "optimizer": {"type": "adamw", "lr": 0.01},
        "validation": {"every_steps": 50},
        "checkpoint": {"every_steps": CHECKPOINT_STEPS},
        "logging": {"every_steps": 1},
    }


def paced_numbers(bench: Bench) -> dict:
    """Returns the probe of `numbers`, with an optimizer that is slow while `cluster.env` has PACED."""
    (code := bench.folder / "code").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name("pacing.py"), code)
    return numbers(bench.store / "numbers.csv") | {
        "train": {"max_steps": 150, "batch_size": 48},
        "optimizer": {"type": "pacing:PacedSGD", "lr": 0.1},
        "checkpoint": {"every_steps": 100},
        "cluster": {"code": str(code)},
    }


class Drill:
    def __init__(
        self, bench: Bench, name: str, values: dict, crash: str | None = None, held: bool = False, **cluster: object
    ) -> None:
        """Submits the job. With `crash`, every rank raises that before its first step."""
        self.bench = bench
        self._orders = bench.store / f"{name}-orders"
        if held:
            self.hold()
        source = Path(__file__).with_name("meddling.py").read_text()
        hook = {"metadata": {"name": name}, "data": {"sitecustomize.py": source}}
        bench.cluster.request("POST", bench.cluster.path(CONFIG_MAP), hook)
        env = {"PYTHONPATH": "/drill", "DRILL_ORDERS": self._orders.url} | ({"DRILL_CRASH": crash} if crash else {})
        self.job = bench.job(name, values, config_map=(name, "/drill"), env=env, **cluster)
        self.run = self.job.run
        submit(self.job.file)

    def hurry(self) -> None:
        (self._orders / "hurry").write("")

    def hold(self) -> None:
        """Keeps the ranks of later attempts in their start-up."""
        (self._orders / "hold").write("")

    def release(self) -> None:
        (self._orders / "hold").remove()

    def joined(self, after: Attempt | None = None) -> Attempt:
        """Waits for a later attempt that every node has joined."""

        def full() -> Attempt | None:
            attempt = self.run.attempts.newest()
            is_later = attempt and (after is None or attempt.number > after.number)
            if is_later and len(self.run.attempts.nodes(attempt.id)[0]) == attempt.nodes:
                return attempt
            assert self.job.on_cluster.get_if_active(), f"{self.job.name} has ended: {self.run.status()}"
            return None

        return eventually(full, f"the next attempt of {self.job.name}", PATIENCE_SECONDS, pause=0.5)

    def training(self, after: Attempt | None = None) -> Attempt:
        """Waits for a later attempt to do a step."""
        attempt = self.joined(after)
        eventually(lambda: self.first_step(attempt) is not None, f"{attempt.id} to train", PATIENCE_SECONDS, pause=0.5)
        self.await_step(self.first_step(attempt))
        return attempt

    def await_step(self, step: int) -> None:
        """Of the attempt that has begun to train."""
        eventually(lambda: self.live_step() >= step, f"step {step} of {self.job.name}", PATIENCE_SECONDS)

    def live_step(self) -> int:
        """By the log of node 0's pod."""
        return _last_step(self.job.log(self.job.running_pod(0)).rpartition("Plan: ")[2])

    def first_step(self, attempt: Attempt) -> int | None:
        pieces = filter(None, map(PIECE.fullmatch, self.run.metrics.names()))
        return next((int(piece["after"]) + 1 for piece in pieces if piece["attempt"] == attempt.id), None)

    def last_step(self, attempt: Attempt) -> int:
        """Of an attempt that has ended, by the log that node 0 stored."""
        files = [file for file in self.run.logs.files() if file.name.startswith(f"{attempt.id}-node-0-")]
        return _last_step("".join(file.read().decode() for file in files))

    def evict(self, node: int) -> int:
        """Returns the exit code, which is 137 if the grace period ran out."""
        pod = self.job.running_pod(node)
        self._patch_metadata(pod, f'"finalizers": ["{_FINALIZER}"]')
        try:
            self.job.evict(pod)
            return self.exit_code(pod)
        finally:
            self._patch_metadata(pod, f'"$deleteFromPrimitiveList/finalizers": ["{_FINALIZER}"]')

    def exit_code(self, pod: PodState) -> int:
        def ended() -> PodState | None:
            state = PodState.of(self.bench.cluster.get(POD, pod.name))
            return None if state.exit_code is None else state

        return eventually(ended, f"the end of {pod.name}").exit_code

    def disown(self, pod: PodState) -> None:
        """Has the controller replace a pod that still runs, as when its node is cut off and then deleted."""
        self._patch_metadata(pod, '"labels": null')

    def processes(self, node: int) -> list[psutil.Process]:
        """Of a node's only container, its first process first. The cluster must be on this machine."""
        own = {contract.NAMESPACE_VARIABLE: self.bench.namespace, contract.JOB_NAME_VARIABLE: self.job.name}
        own["PET_NODE_RANK"] = str(node)
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.cmdline()[1:] == ["-m", "train_entry"] and own.items() <= process.environ().items():
                    return [process, *process.children(recursive=True)]
        raise AssertionError(f"Node {node} of {self.job.name} has no process on this machine.")

    def remove(self) -> None:
        with contextlib.suppress(Rejected):
            if found := self.job.on_cluster.get_if_active():
                self.bench.cluster.delete(self.job.on_cluster.kind.resource, found)

    def _patch_metadata(self, pod: PodState, fields: str) -> None:
        self.bench.kubectl("patch", "pod", pod.name, f'--patch={{"metadata": {{{fields}}}}}').finish()


def _last_step(log: str) -> int:
    return max(map(int, re.findall(r"^step (\d+)/", log, re.MULTILINE)), default=0)
