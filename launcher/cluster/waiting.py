"""Waits for a job to end, telling what its pods do meanwhile.

It polls, so it holds no connection that could drop and no resource version that could expire.
"""

import time
from collections.abc import Callable

from launcher.cluster.client import Unreachable
from launcher.cluster.diagnosis import ending_of, hidden_obstacle
from launcher.cluster.jobs import ClusterJob, is_live
from launcher.cluster.logs import store_outage
from launcher.cluster.outages import OutageTimer
from launcher.cluster.pods import PodState
from launcher.manifests.resources import Manifest
from train_entry.console import log
from train_entry.errors import PodtrainError
from train_entry.runs.status import Status

POLL_SECONDS = 1.0
OUTAGE_SECONDS = 300
_EVENTS_SECONDS = 5


class TimedOut(PodtrainError):
    exit_code = 124


class JobWatch:
    def __init__(self, job: ClusterJob, uid: str, on_pod: Callable[[Manifest], None] | None = None) -> None:
        """`on_pod` gets each pod at each look."""
        self._job = job
        self._uid = uid
        self._on_pod = on_pod
        self._pods: dict[str, Manifest] = {}
        self._obstacle: str | None = None
        self._began = time.time()
        self._next_events = time.monotonic() + _EVENTS_SECONDS

    def until_ended(self, timeout: float | None = None) -> Status:
        """How the job ended, as far as the cluster knows. Suspension and deletion end it too."""
        started = time.monotonic()
        outage = OutageTimer(OUTAGE_SECONDS, f"The job {self._job.reference} may still be running.")
        while True:
            try:
                if ending := self._look():
                    return ending
                outage.record_success()
            except Unreachable as error:
                outage.record_failure(error)
            if timeout is not None and time.monotonic() - started >= timeout:
                raise TimedOut(f"The job {self._job.reference} has not ended after {timeout:g} s. It goes on.")
            time.sleep(POLL_SECONDS)

    def _look(self) -> Status | None:
        job = self._job
        found = job.get()
        if found is None or found["metadata"]["uid"] != self._uid:
            return self._stopped("deleted")
        pods = job.pods()  # read after the job, so that an ended job's log is whole
        for pod in pods:
            self._report(pod)
        if ending := ending_of(job, found, list(self._pods.values())):
            return ending
        if job.is_paused(found):
            return None if any(map(is_live, pods)) else self._stopped("suspended")
        if time.monotonic() >= self._next_events:
            self._next_events = time.monotonic() + _EVENTS_SECONDS
            states = map(PodState.of, pods)
            obstacle = hidden_obstacle(job, found, pods) or store_outage(job.cluster, states, since=self._began)
            if obstacle and obstacle != self._obstacle:
                log.info("%s", obstacle)
            self._obstacle = obstacle
        return None

    def _stopped(self, how: str) -> Status:
        reference = self._job.reference
        return Status(state="stopped", reason=f"The job {reference} was {how}.", exit_code=143, job=reference)

    def _report(self, pod: Manifest) -> None:
        state = PodState.of(pod)
        before, self._pods[state.uid] = self._pods.get(state.uid), pod
        if self._on_pod:
            self._on_pod(pod)
        is_news = before is None or str(state) != str(PodState.of(before))
        # The reason for exits 1 and 2 is told once, as the job's.
        if is_news and state.exit_code not in (1, 2) and (state.phase != "Pending" or state.detail):
            log.info("Pod %s", state)
