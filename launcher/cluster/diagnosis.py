"""Joins what a job, its pods and its run folder say into one status, with the reason in plain words."""

import time

from launcher.cluster.client import Rejected
from launcher.cluster.jobs import ClusterJob, is_live
from launcher.cluster.kueue import why_queued
from launcher.cluster.logs import store_outage
from launcher.cluster.pods import PodState, epoch_seconds
from launcher.manifests.queues import kueue_queue_of
from launcher.manifests.resources import EVENT, Manifest
from launcher.manifests.trainjob import child_job_name
from train_entry.runs.status import State, Status

_NO_PODS_SECONDS = 30


def joined(stored: Status | None, job: ClusterJob, found: Manifest | None, pods: list[Manifest]) -> Status:
    reference = job.reference
    status = stored or Status(state="pending", name=reference.name, job=reference)

    def but(state: State, reason: str | None, exit_code: int | None = None) -> Status:
        return status.replace(state=state, reason=reason, exit_code=exit_code, seconds_left=None, job=reference)

    is_its_own = status.job == reference
    is_final = status.state in ("succeeded", "failed")
    if found is None or "deletionTimestamp" in found["metadata"]:
        # A live claim outranks the absence of its job: the current context may be another cluster.
        if is_final or status.state == "running" or not is_its_own:
            return status
        return but("stopped", f"The job {reference} was deleted, or is on another cluster.", 143)
    if ending := ending_of(job, found, pods):
        # The run knows the reason better than the cluster, unless the pods never got to write it.
        return status if is_final or not is_its_own else but(ending.state, ending.reason, ending.exit_code)
    is_older = status.updated < epoch_seconds(found["metadata"]["creationTimestamp"])
    if status.state == "succeeded" or (is_final and not is_older) or (status.state == "running" and not is_its_own):
        return status
    if job.is_paused(found):
        if any(map(is_live, pods)):
            return status.replace(reason="The job is being suspended.")
        return but("stopped", f"The job is suspended. `{job.command('resume')}` continues it.", 143)
    if reason := obstacle(job, found, pods):
        return but("pending", reason)
    if status.state == "running":
        return status
    if reason := store_outage(job.cluster, map(PodState.of, pods), since=status.updated):
        return but("pending", reason)
    return but("pending", " ".join(filter(None, ["The pods are starting.", _last_trouble(status, pods)])))


def ending_of(job: ClusterJob, found: Manifest, pods: list[Manifest]) -> Status | None:
    """How the job ended, as far as the cluster knows."""
    condition = job.kind.ending(found)
    if condition is None:
        return None
    if condition["type"] != "Failed":
        return Status(state="succeeded", exit_code=0, job=job.reference)
    failed = [pod for pod in map(PodState.of, pods) if pod.exit_code]
    culprit = next((pod for pod in failed if pod.exit_code in (1, 2)), failed[-1] if failed else None)
    reason = f"The job {job.reference} failed: {culprit or condition.get('message') or condition.get('reason')}"
    code = 2 if culprit and culprit.exit_code == 2 else 1
    return Status(state="failed", reason=reason, exit_code=code, job=job.reference)


def obstacle(job: ClusterJob, found: Manifest, pods: list[Manifest]) -> str | None:
    """What keeps an active job from having all its pods running."""
    stuck = [pod for pod in map(PodState.of, filter(is_live, pods)) if pod.detail and pod.exit_code is None]
    if stuck:
        return f"Pod {stuck[0]}" + (f" {len(stuck)} pods are held up." if len(stuck) > 1 else "")
    return hidden_obstacle(job, found, pods)


def hidden_obstacle(job: ClusterJob, found: Manifest, pods: list[Manifest]) -> str | None:
    """An obstacle that no pod's status shows."""
    if (queue := kueue_queue_of(found)) and job.kind.is_suspended(found):
        return why_queued(job, found, queue)
    live = list(filter(is_live, pods))
    starting = [pod for pod in map(PodState.of, live) if pod.phase == "Pending" and not pod.detail]
    if starting and (said := _newest_warning(job, {"involvedObject.uid": starting[0].uid}, "FailedMount")):
        return f"Pod {starting[0].name} cannot mount a volume: {said}"
    if len(live) >= job.kind.size(found):
        return None
    since = max(each["metadata"]["creationTimestamp"] for each in (found, *pods))
    if job.reference.kind == "trainjob":
        maker = {"involvedObject.kind": "Job", "involvedObject.name": child_job_name(job.reference.name)}
    else:
        maker = {"involvedObject.uid": found["metadata"]["uid"]}
    if said := _newest_warning(job, maker, "FailedCreate", since):
        cause = said.partition("is forbidden: ")[2] or said
        if "quota" in cause:
            return f"The namespace's quota has no room for the pods ({cause}). Wait for other jobs, or ask for less."
        return f"The cluster refuses the job's pods: {cause}"
    if not pods and not found.get("status") and time.time() - epoch_seconds(since) > _NO_PODS_SECONDS:
        return f"Nothing has made the job's pods. Is {job.kind.operator or 'the Job controller'} running?"
    return None


def _last_trouble(status: Status, pods: list[Manifest]) -> str | None:
    if killed := [pod for pod in map(PodState.of, pods) if pod.exit_code not in (None, 0, 143)]:
        return f"Before that, pod {killed[-1]}"
    return status.reason and f"Before that: {status.reason}"


def _newest_warning(job: ClusterJob, about: dict[str, str], reason: str, since: str = "") -> str | None:
    try:
        events = job.cluster.find(EVENT, fields={"type": "Warning", **about})
    except Rejected:  # they only add to the picture
        return None
    told = [
        (event.get("lastTimestamp") or event["metadata"]["creationTimestamp"], event.get("message", ""))
        for event in events
        if event.get("reason", "").startswith(reason)
    ]
    return " ".join(max(told)[1].split()) if told and max(told)[0] >= since else None
