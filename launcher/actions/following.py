"""Looking at a run from outside: its status, its log and its end, with or without a job on a cluster."""

import time
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from launcher.actions.locating import Located, Locator
from train_entry.console import log
from train_entry.errors import InputError, listed
from train_entry.runs.attempts import attempt_number
from train_entry.runs.folder import LOG_PIECE, RunFolder
from train_entry.runs.status import Status

if TYPE_CHECKING:
    from launcher.cluster.jobs import ClusterJob

Show = Callable[[int, str], None]
"""Takes a node and a line of its log."""

_POLL_SECONDS = 2.0


def status_of(locator: Locator, run: str) -> tuple[Status, list[dict[str, Any]]]:
    """The status, and the job's pods. The cluster adds to it if it answers."""
    located = locator.locate(run)
    stored = located.stored_status()

    def join() -> tuple[Status, list[dict[str, Any]]] | None:
        if (job := locator.job_of(located, stored)) is None:
            return None
        from launcher.cluster.diagnosis import joined
        from launcher.cluster.pods import PodState

        found = job.get()
        pods = job.pods() if found else []
        shown = ("name", "phase", "exit_code", "detail")
        rows = [
            {"node": job.kind.node_of(pod), **{name: getattr(PodState.of(pod), name) for name in shown}} for pod in pods
        ]
        return joined(stored, job, found, pods), rows

    is_over = stored and stored.state == "succeeded"
    if result := (None if is_over else locator.if_possible(join)):
        return result
    if stored is None:
        raise InputError(f"{located.existing().root} has no record of an attempt.")
    return stored, []


def wait_for(locator: Locator, run: str, timeout: float | None) -> Status:
    """The status with which the run ends or stops. It has an `exit_code`."""
    from launcher.cluster.diagnosis import joined
    from launcher.cluster.waiting import JobWatch, TimedOut

    located = locator.locate(run)
    status = located.stored_status()
    job = None if status and status.state == "succeeded" else locator.job_of(located, status)
    if job and (found := job.get()):
        return outcome(JobWatch(job, found["metadata"]["uid"]).until_ended(timeout), located.stored_status())
    folder, started = located.existing(), time.monotonic()
    while True:
        status = joined(folder.status(), job, None, []) if job else folder.status()
        if status and status.state not in ("pending", "running"):
            return _with_code(status)
        if timeout is not None and time.monotonic() - started >= timeout:
            raise TimedOut(f"The run in {folder.root} has not ended after {timeout:g} s. It goes on.")
        time.sleep(_POLL_SECONDS)


def outcome(ending: Status, stored: Status | None) -> Status:
    """The run knows how it ended better than the cluster, unless the pods never got to write it."""
    if stored is None:
        return ending
    if stored.job == ending.job and stored.state in ("succeeded", "failed"):
        return _with_code(stored)
    return stored.replace(state=ending.state, reason=ending.reason, exit_code=ending.exit_code)


def show_logs(locator: Locator, run: str, show: Show, node: int | None, follow: bool) -> None:
    """The run folder tells of the pods that are gone, and the cluster of the others."""
    located = locator.locate(run)
    stored = located.stored_status()

    def live_job() -> "tuple[ClusterJob, dict[str, Any]] | None":
        job = locator.job_of(located, stored)
        return (job, found) if job and (found := job.get()) else None

    if live := locator.if_possible(live_job):
        _show_with_pods(located, live[0], live[1]["metadata"]["uid"], show, node, follow)
        return
    folder = located.existing()
    reader = StoredLogs(folder, node)
    while True:
        status = folder.status()  # read first, so that an ended run's log is whole
        for each in reader.new_lines():
            show(*each)
        if not (follow and status and (status.state == "running" or (status.state == "pending" and not status.job))):
            return
        time.sleep(_POLL_SECONDS)


def _show_with_pods(located: Located, job: "ClusterJob", uid: str, show: Show, node: int | None, follow: bool) -> None:
    from launcher.cluster.logs import LogReader
    from launcher.cluster.pods import PodState, epoch_seconds
    from launcher.cluster.waiting import JobWatch

    reader, pods = LogReader(job.cluster), job.pods()
    oldest = {job.kind.node_of(pod): epoch_seconds(pod["metadata"]["creationTimestamp"]) for pod in reversed(pods)}
    for each in StoredLogs(RunFolder(located.output), node).new_lines(born_before=oldest):
        show(*each)

    def show_pod(pod: dict[str, Any]) -> None:
        if node in (None, rank := job.kind.node_of(pod)):
            for line in reader.new_lines(PodState.of(pod)):
                show(rank, line)

    for pod in pods:
        show_pod(pod)
    if follow and (reason := JobWatch(job, uid, show_pod).until_ended().reason):
        log.info("%s", reason)
    if reader.unanswered:
        log.warning("The log of %s may be incomplete: the cluster did not answer.", listed(sorted(reader.unanswered)))


class StoredLogs:
    def __init__(self, folder: RunFolder, node: int | None) -> None:
        self._folder = folder
        self._node = node
        self._read: dict[str, int] = {}

    def new_lines(self, born_before: Mapping[int, float] | None = None) -> Iterator[tuple[int, str]]:
        """By attempt, then by node. `born_before` leaves out what a node's supervisors wrote from that time on."""
        folder, floor = self._folder, self._folder.attempts.reset().floor
        pieces = filter(None, map(LOG_PIECE.fullmatch, folder.logs.names()))
        order = sorted((attempt_number(p[0]), int(p["node"]), int(p["index"]), p["attempt"], p[0]) for p in pieces)
        for number, node, _, attempt, name in order:
            if number <= floor or self._node not in (None, node):
                continue
            if born_before and node in born_before and folder.attempts.start(attempt, node).born >= born_before[node]:
                continue
            file = folder.logs / name
            if name in self._read and file.size() == self._read[name]:
                continue
            content = file.read_if_present() or b""
            for line in content[self._read.get(name, 0) :].decode(errors="replace").splitlines():
                yield node, line
            self._read[name] = len(content)


def _with_code(status: Status) -> Status:
    codes = {"succeeded": 0, "failed": status.exit_code or 1}
    return status.replace(exit_code=codes.get(status.state, 143))
