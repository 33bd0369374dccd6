"""Waits for a job to end, telling what its pods do meanwhile. It polls, so a dropped connection costs nothing."""

import time

from launcher.cluster.client import Unreachable
from launcher.cluster.jobs import ClusterJob
from launcher.cluster.logs import LogReader
from launcher.cluster.pods import PodState
from launcher.manifests.resources import Manifest
from train_entry.console import log
from train_entry.runs.records import Status

POLL_SECONDS = 1.0
OUTAGE_SECONDS = 300
_NO_PODS_SECONDS = 30


class JobWatch:
    def __init__(self, job: ClusterJob, uid: str, follow: bool = False) -> None:
        self._job = job
        self._uid = uid
        self._logs = LogReader(job.cluster) if follow else None
        self._pods: dict[str, PodState] = {}
        self._no_pods_since: float | None = time.monotonic()

    def until_ended(self) -> Status:
        """How the job ended, as far as the cluster knows."""
        failing_since = None
        while True:
            try:
                if ending := self._look():
                    return ending
                failing_since = None
            except Unreachable as error:
                if failing_since is None:
                    failing_since = time.monotonic()
                    log.warning("%s Retrying for %d s.", error, OUTAGE_SECONDS)
                elif time.monotonic() - failing_since > OUTAGE_SECONDS:
                    raise Unreachable(f"{error} The job {self._job.reference} may still be running.") from error
            time.sleep(POLL_SECONDS)

    def _look(self) -> Status | None:
        reference = self._job.reference
        found = self._job.get()
        if found is None or found["metadata"]["uid"] != self._uid:
            return Status(state="stopped", reason=f"The job {reference} was deleted.", exit_code=143, job=reference)
        for pod in self._job.pods():  # read after the job, so that an ended job's log is whole
            self._report(pod)
        self._report_absence()
        condition = self._job.kind.ending(found)
        if condition is None:
            return None
        if condition["type"] != "Failed":
            return Status(state="succeeded", exit_code=0, job=reference)
        failed = [pod for pod in self._pods.values() if pod.exit_code]
        culprit = next((pod for pod in failed if pod.exit_code in (1, 2)), failed[-1] if failed else None)
        reason = f"The job {reference} failed: {culprit or condition.get('message') or condition.get('reason')}"
        return Status(
            state="failed", reason=reason, exit_code=2 if culprit and culprit.exit_code == 2 else 1, job=reference
        )

    def _report(self, pod: Manifest) -> None:
        state = PodState.of(pod)
        before, self._pods[state.uid] = self._pods.get(state.uid), state
        is_drained = before is not None and before.exit_code is not None
        if self._logs and state.phase != "Pending" and not is_drained and self._job.kind.node_of(pod) == 0:
            for line in self._logs.new_lines(state):
                log.info("%s", line)
        # The reason for exits 1 and 2 is told once, as the job's.
        if str(state) != str(before) and state.exit_code not in (1, 2) and (state.phase != "Pending" or state.detail):
            log.info("Pod %s", state)

    def _report_absence(self) -> None:
        if self._pods or self._no_pods_since is None or time.monotonic() - self._no_pods_since < _NO_PODS_SECONDS:
            return
        self._no_pods_since = None
        reference = self._job.reference
        log.warning(
            "The job has no pods yet. A quota, a queue or a stopped controller may hold it: "
            "see `kubectl describe %s %s -n %s`.",
            reference.kind,
            reference.name,
            reference.namespace,
        )
