"""A job whose pods are real supervisors, torchruns and workers on this machine. Only Kubernetes is left out."""

import contextlib
import http.client
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from pathlib import Path

import psutil

from tests.support.processes import eventually, free_port, workers_of
from tests.support.tasks.drill_task import drill_experiment
from tests.support.training import fit, folder_of, outcome_of
from train_entry.config.document import merged

# Pods have an address each, and these processes share one. So each needs a port of its own for its metrics.
_POD = "import sys, train_entry.pod_contract as c; c.METRICS_PORT = {}; {}\nfrom train_entry.commands.pod import main"


class LocalPod:
    def __init__(self, command, port, log, **options):
        self.port, self.log_file = port, log
        self._steps, self._read_bytes = [], 0
        with log.open("w") as stream:
            self.process = subprocess.Popen(command, stdout=stream, stderr=stream, **options)

    @property
    def log(self):
        return self.log_file.read_text()

    def steps(self):
        """Returns the steps that this pod has printed, as the leader does."""
        with self.log_file.open("rb") as file:
            file.seek(self._read_bytes)
            lines = file.read().rpartition(b"\n")[0]
        self._read_bytes += len(lines)
        self._steps += map(int, re.findall(rb"\nstep (\d+)/", lines))
        return self._steps

    def processes(self):
        with contextlib.suppress(psutil.Error):
            if self.process.poll() is None:
                first = psutil.Process(self.process.pid)
                return [first, *first.children(recursive=True)]
        return []

    def workers(self):
        with contextlib.suppress(psutil.Error):
            return workers_of(self.process.pid)
        return []

    def send_to_all(self, number):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)

    def kill(self):
        self.send_to_all(signal.SIGKILL)
        self.process.wait()

    def metrics(self):
        gone = contextlib.suppress(OSError, http.client.HTTPException)  # the pod may exit halfway through its answer
        with gone, urllib.request.urlopen(f"http://127.0.0.1:{self.port}/metrics") as answer:
            return answer.read().decode()
        return ""

    def exit_code(self, seconds=180):
        """Waits for the end. The pod is scraped meanwhile, so that it need not wait for Prometheus."""
        eventually(lambda: self.process.poll() is not None or (self.metrics() and False), seconds)
        return self.process.returncode


class LocalJob:
    def __init__(self, folder, nodes, values=None, step_seconds=0.2, **cluster):
        (code := folder / "code").mkdir(parents=True)
        shutil.copy(Path(__file__).parents[1] / "tasks/drill_task.py", code)
        (orders := folder / "orders").mkdir()
        self.folder, self.orders, self.nodes, self.step_seconds = folder, orders, nodes, step_seconds
        self.values = merged(drill_experiment(), values or {}) | {"name": "drill", "output": str(folder / "run")}
        self.values["cluster"] = {"kind": "job", "nodes": nodes, "code": str(code), **cluster}
        self.run = folder_of(folder / "run")
        self.pods, self.started = {}, []

    def __enter__(self):
        return self

    def __exit__(self, *raised):
        for pod in self.started:
            pod.kill()
            if any(raised):
                print(
                    f"--- {pod.log_file.name}\n"
                    + re.sub(r"(?m)^((validation at )?step .*\n){3,}", "...\n", pod.log)[-3000:]
                )

    def start(self, *nodes, prelude="", **variables):
        """Starts a pod for each of the nodes, by default for all, and returns the last."""
        for node in nodes or range(self.nodes):
            environment = os.environ | {
                "PODTRAIN_EXPERIMENT": json.dumps(self.values),
                "PODTRAIN_POD_IP": "127.0.0.1",
                "PODTRAIN_JOB_UID": "first",
                "GLOO_SOCKET_IFNAME": "lo",
                "PET_NNODES": str(self.nodes),
                "PET_NODE_RANK": str(node),
                "PET_NPROC_PER_NODE": str(self.values["cluster"].get("procs_per_node", 1)),
                "DRILL_ORDERS": str(self.orders),
                "DRILL_STEP_SECONDS": str(self.step_seconds),
            }
            log = self.folder / f"pod-{len(self.started)}-node-{node}.log"
            options = self.process_options(node) | {"env": environment | variables}
            self.pods[node] = LocalPod(self.command(node, port := free_port(), prelude), port, log, **options)
            self.started.append(self.pods[node])
        return self.pods[node]

    def command(self, node, metrics_port, prelude):
        return [sys.executable, "-c", _POD.format(metrics_port, prelude) + "; sys.exit(main())"]

    def process_options(self, node):
        return {}

    def order(self, name, content=""):
        (self.orders / name).write_text(content)

    def spring(self, place):
        """Waits until a process hangs at that place, and returns its node."""
        self.order(f"trap-{place}")
        return self.sprung()

    def sprung(self):
        node = eventually(lambda: (self.orders / "sprung").exists() and (self.orders / "sprung").read_text())
        (self.orders / "sprung").unlink()
        return int(node)

    def group(self):
        return self.run.groups.newest()

    def printed_steps(self):
        return sorted(step for pod in self.started for step in pod.steps())

    def step(self):
        return max((step for pod in self.started for step in pod.steps()[-1:]), default=0)

    def latest_size(self):
        """Returns the number of nodes of the newest group if that has made a step, and else 0."""
        group = self.group()
        return len(group.members) if group and group.trains and self.step() > max(0, group.position // 2) else 0

    def training(self, *nodes, seconds=180):
        """Waits until just these nodes, by default all, have made a step together. Returns their group."""
        wanted = sorted(nodes or range(self.nodes))

        def has_stepped():
            group = self.group()
            if group and group.trains and sorted(member.node for member in group.members) == wanted:
                is_current = all(self.run.groups.node_record(member.node).member == member for member in group.members)
                return is_current and self.step() > max(0, group.position // 2) + 1 and group
            return None

        return eventually(has_stepped, seconds)

    def status_saying(self, words):
        return eventually(lambda: (status := self.run.status()) and words in (status.reason or "") and status)

    def finish(self):
        """Lets the run end, and returns the exit codes of the pods that still ran."""
        running = [pod for pod in self.pods.values() if pod.process.poll() is None]
        self.order("hurry")
        return [pod.exit_code() for pod in running]

    def undisturbed(self):
        fit(self.values, {"output": self.folder / "undisturbed"})
        return outcome_of(self.folder / "undisturbed")
