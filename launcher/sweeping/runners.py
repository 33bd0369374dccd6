"""Where trials run: as processes here, or as jobs on a cluster."""

import contextlib
import os
import signal
import socket
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Protocol

from launcher.cluster.client import Kubernetes
from launcher.cluster.jobs import ClusterJob
from launcher.cluster.submission import submit_experiment
from train_entry.config.experiment import Experiment
from train_entry.runs.folder import RunFolder
from train_entry.supervision.torchrun import threads_for_each


class Runner(Protocol):
    def start(self, experiment: Experiment) -> None:
        """Starts or resumes a trial, or adopts it if it still runs from before."""

    def ending(self, experiment: Experiment) -> str | None:
        """None while the trial runs. After that, why it failed, if its run folder cannot tell."""

    def stop(self, experiment: Experiment) -> None: ...

    def close(self) -> None: ...


class LocalRunner:
    def __init__(self, procs: int, parallel: int) -> None:
        self._procs = procs
        self._threads = threads_for_each(procs * parallel)
        self._scratch = tempfile.TemporaryDirectory(prefix="podtrain-sweep-")
        self._processes: dict[str, subprocess.Popen[bytes]] = {}

    def start(self, experiment: Experiment) -> None:
        if _orphan(experiment):
            return
        file = Path(self._scratch.name, f"{experiment.output.name}.yaml")
        file.write_text(experiment.to_yaml(), encoding="utf-8")
        with file.with_suffix(".log").open("wb") as log:
            self._processes[experiment.name] = subprocess.Popen(
                [sys.executable, "-P", "-m", "launcher", "run", str(file), f"--procs={self._procs}"],
                env={"OMP_NUM_THREADS": str(self._threads), **os.environ},
                stdin=subprocess.DEVNULL,
                stdout=subprocess.DEVNULL,
                stderr=log,
                start_new_session=True,
            )

    def ending(self, experiment: Experiment) -> str | None:
        process = self._processes.get(experiment.name)
        if process is None:
            return None if _orphan(experiment) else ""
        if process.poll() is None:
            return None
        said = Path(self._scratch.name, f"{experiment.output.name}.log").read_text(errors="replace").splitlines()
        return said[-1].removeprefix("error: ") if said and process.returncode in (1, 2) else ""

    def stop(self, experiment: Experiment) -> None:
        if process := self._processes.pop(experiment.name, None):
            process.terminate()
            process.wait()
        elif pid := _orphan(experiment):
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGTERM)

    def close(self) -> None:
        """Each trial that still runs stops with a checkpoint."""
        for process in self._processes.values():
            process.terminate()
        for process in self._processes.values():
            process.wait()
        self._scratch.cleanup()


class ClusterRunner:
    """Its jobs go on when the sweep is interrupted."""

    def __init__(self, cluster: Kubernetes) -> None:
        self._cluster = cluster
        self._jobs: dict[str, ClusterJob] = {}

    def start(self, experiment: Experiment) -> None:
        self._jobs[experiment.name] = ClusterJob(self._cluster, submit_experiment(experiment, self._cluster).job)

    def ending(self, experiment: Experiment) -> str | None:
        job = self._jobs[experiment.name]
        return None if job.get_if_active() else f"its job {job.reference} ended or was deleted"

    def stop(self, experiment: Experiment) -> None:
        job = self._jobs[experiment.name]
        if found := job.get():
            job.cluster.delete(job.kind.resource, found)

    def close(self) -> None:
        pass


def _orphan(experiment: Experiment) -> int | None:
    """The process of a trial that outlived a sweep which was killed."""
    attempt = RunFolder(experiment.output).attempts.newest()
    is_here = attempt and attempt.is_live and not attempt.owner.job and attempt.owner.host == socket.gethostname()
    return attempt.owner.pid if attempt and is_here else None
