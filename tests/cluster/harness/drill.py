"""A cheap job that trains slowly, and the faults that can befall its pods."""

import contextlib
import random
import re
import shutil
import subprocess
import threading
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import psutil

from launcher import submit
from launcher.cluster.client import Rejected
from launcher.cluster.pods import PodState
from launcher.manifests.resources import POD
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.polling import eventually
from tests.support.tasks import drill_task
from train_entry.config.document import merged
from train_entry.runs.groups import Group
from train_entry.storage import Location

PATIENCE_SECONDS = 300

_SUBMITTING = threading.Lock()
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
        "checkpoint": {"every_steps": 12},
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
    """A job of the task in `tests/support/tasks/drill_task.py`."""

    def __init__(
        self,
        bench: Bench,
        name: str,
        orders: Sequence[str] = (),
        steps: int = 1000,
        spec: dict | None = None,
        container: dict | None = None,
        shard: str | None = None,
        **cluster: object,
    ) -> None:
        """`spec` and `container` are laid over the pod's. `values` stay those of an unsharded run."""
        self.bench = bench
        self.orders = bench.store / f"{name}-orders"
        for order in orders:
            (self.orders / order).write("")
        (code := bench.folder / "drill").mkdir(exist_ok=True)
        with _SUBMITTING:
            shutil.copy(drill_task.__file__, code)
        self.values = drill_task.drill_experiment(steps) | {"cluster": {"code": str(code)}}
        self._room = f"podtrain.test/{bench.namespace}-{name}"
        self.make_room(True)
        env = {"DRILL_ORDERS": self.orders.url, "DRILL_STEP_SECONDS": "0.5"}
        pod = {"spec": {"nodeSelector": {self._room: "yes"}} | (spec or {})}
        values = merged(self.values, {"train": {"shard": shard}} if shard else {})
        self.job = bench.job(name, values, env=env, pod=pod, container=container, **cluster)
        self.run = self.job.run
        with _SUBMITTING:  # loading an experiment changes sys.path
            submit(self.job.file)

    def hurry(self) -> None:
        (self.orders / "hurry").write("")

    def make_room(self, has_room: bool) -> None:
        """Says whether the scheduler can place new pods of this job. Those that run stay."""
        self.bench.kubectl("label", "nodes", "--all", self._room + ("=yes" if has_room else "-")).finish()

    def group(self, wanted: Callable[[Group], object], what: str) -> Group:
        def found() -> Group | None:
            group = self.run.groups.newest()
            if group and wanted(group):
                return group
            assert self.job.on_cluster.get_if_active(), f"{self.job.name} has ended: {self.run.status()}"
            return None

        return eventually(found, f"{what} in {self.job.name}", PATIENCE_SECONDS, pause=0.5)

    def training(self, *nodes: int) -> Group:
        """Waits for a group of just these nodes to make a step."""

        def has_stepped(group: Group) -> bool:
            is_wanted = group.trains and sorted(member.node for member in group.members) == sorted(nodes)
            return is_wanted and self.live_step(group) > max(0, group.position // 2) + 1

        return self.group(has_stepped, f"a step of the nodes {nodes}")

    def await_proof(self, node: int) -> None:
        """Waits until the node has trained for so long that its death is no failure."""
        eventually(
            lambda: self.run.groups.node_record(node).passed_probation,
            f"node {node} to be proven",
            PATIENCE_SECONDS,
            pause=1,
        )

    def live_step(self, group: Group) -> int:
        """By the log of the leader's pod."""
        pod = self.job.pods().get(group.leader.node)
        with contextlib.suppress(Rejected):
            return last_step(self.job.log(pod)) if pod else 0
        return 0

    @contextlib.contextmanager
    def firewall(self, nodes: Sequence[int], *rules: str) -> Iterator[None]:
        """Applies nftables rules to what the nodes' pods send and receive, inside the pods' own network namespaces."""
        chains = "".join(
            f"chain {hook} {{ type filter hook {hook} priority 0; {'; '.join(rules)}; }}\n"
            for hook in ("input", "output")
        )
        pids = [self.processes(node)[0].pid for node in nodes]
        for pid in pids:
            _nft(pid, f"table inet drill {{\n{chains}}}\n")
        try:
            yield
        finally:
            for pid in pids:
                _nft(pid, "delete table inet drill\n")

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

    def processes(self, node: int) -> list[psutil.Process]:
        """Of a node's only container, its first process first. The cluster must be on this machine."""
        processes = self.job.processes(node)
        assert processes, f"Node {node} of {self.job.name} has no process on this machine."
        return processes

    def remove(self) -> None:
        with contextlib.suppress(Rejected):
            if found := self.job.on_cluster.get_if_active():
                self.bench.cluster.delete(self.job.on_cluster.kind.resource, found)

    def _patch_metadata(self, pod: PodState, fields: str) -> None:
        self.bench.kubectl("patch", "pod", pod.name, f'--patch={{"metadata": {{{fields}}}}}').finish()


def _nft(pid: int, script: str) -> None:
    subprocess.run(["nsenter", f"--target={pid}", "--net", "nft", "--file=-"], input=script, text=True, check=True)


def last_step(log: str) -> int:
    return max(map(int, re.findall(r"^step (\d+)/", log, re.MULTILINE)), default=0)
