"""Stops a pod that has passed its job's deadline or one of its own limits, and gives the cause."""

import contextlib
import json
import os
import threading
import time
from collections.abc import Iterable
from pathlib import Path

from train_entry import pod_contract as contract
from train_entry.config.experiment import Experiment
from train_entry.runs.attempts import CLAIM_SECONDS
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.storage.records import Record, Value, digest
from train_entry.supervision.signals import Signals

_POLL_SECONDS = 2
_HEAD_START_SECONDS = 5


class PodLimits(Value):
    """The limits in a pod's template that the kubelet enforces with a signal, which looks like any eviction's."""

    seconds: int | None = None
    """The pod's `activeDeadlineSeconds`."""
    disk: list[tuple[list[str], int]] = []
    """Sets of folders, each with the most bytes that they may hold together."""

    @classmethod
    def from_environment(cls) -> "PodLimits":
        return cls(**json.loads(os.environ.get(contract.LIMITS_VARIABLE, "{}")))


class Clock(Record):
    """The record of when the first pod of a submission started. It lies in the run folder, and outlasts any pod."""

    format: int = 1
    submission: str
    """A digest of the job's uid and the launcher's last mark."""
    started: float


def submission_start(folder: RunFolder, job_uid: str) -> float:
    """Returns the Unix time at which the job's first pod started. That pod stores it."""
    folder.check_is_ours()
    reset, file = folder.attempts.read_reset(), folder.root / "clock.json"
    submission = digest(json.dumps([job_uid, reset.after, reset.status and reset.status.updated]).encode())[:16]
    clock, status = Clock.read(file), folder.status()
    # A job with no uid that kubectl has made again differs from its namesake only in that the run had failed.
    has_failed = status and status.state == "failed" and time.time() - status.updated > CLAIM_SECONDS / 2
    if clock is None or clock.submission != submission or (has_failed and status and status.updated > clock.started):
        clock = Clock(submission=submission, started=time.time())
        clock.write(file)
    return clock.started


def pod_start() -> float:
    """Returns when the kubelet made the pod's scratch folders, which it does before it pulls the image.

    Call it before anything is written there.
    """
    made = [Path(folder).stat().st_mtime for folder in contract.SCRATCH.values() if os.path.ismount(folder)]
    return min(made, default=time.time())


class LimitWatcher(threading.Thread):
    """Stops the node before the kubelet would, so that passing a limit counts as a failure and has its cause."""

    def __init__(self, experiment: Experiment, job_uid: str, limits: PodLimits, born: float, signals: Signals) -> None:
        """Starts the job's clock, unless an earlier pod has. `born` is when this pod started."""
        super().__init__(name="podtrain-limits", daemon=True)
        self._limits = limits
        self._born = born
        self._signals = signals
        self._deadline_seconds = experiment.cluster_config.deadline_seconds
        self._job_start = submission_start(RunFolder(experiment.output), job_uid) if self._deadline_seconds else 0

    def run(self) -> None:
        while not (cause := self.passed_limit(time.time())):
            time.sleep(_POLL_SECONDS)
        self._signals.stop_for(cause)

    def passed_limit(self, now: float) -> Outcome | None:
        """Returns the outcome with which the pod must stop, if it must."""
        if self._deadline_seconds and now - self._job_start >= self._deadline_seconds:
            reason = f"The job reached its deadline of {self._deadline_seconds} s (cluster.deadline_seconds)."
            return Outcome(ending="fatal", reason=f"{reason} `podtrain resume` continues it for as long again.")
        if (seconds := self._limits.seconds) and now - self._born >= seconds - _HEAD_START_SECONDS:
            reason = f"a pod reached its activeDeadlineSeconds of {seconds}. Use cluster.deadline_seconds"
            return Outcome.failure_of_pod(reason, is_at_limit=True)
        for folders, most in self._limits.disk:
            if (used := _bytes_in(folders)) > most:
                where = " and ".join(folders)
                excess = f"a pod has {used / 2**20:,.0f} MiB in {where}, and its limit is {most / 2**20:,.0f} MiB"
                reason = f"{excess}. Raise cluster.disk, or the limit in cluster.pod"
                return Outcome.failure_of_pod(reason, is_at_limit=True)
        return None


def _bytes_in(folders: Iterable[str]) -> int:
    """Returns the folders' size in disk blocks, as the kubelet counts it. It leaves out volumes mounted in them."""
    total = 0
    for folder in folders:
        for parent, children, files in os.walk(folder):
            children[:] = [name for name in children if not os.path.ismount(f"{parent}/{name}")]
            for name in files:
                with contextlib.suppress(OSError):
                    total += os.lstat(f"{parent}/{name}").st_blocks * 512
    return total
