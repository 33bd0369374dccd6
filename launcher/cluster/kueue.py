"""Reads from Kueue why a queued job waits. Kueue keeps that in the Workload that it makes for each job."""

import time

from launcher.cluster.client import Kubernetes, Rejected
from launcher.cluster.jobs import ClusterJob
from launcher.cluster.pods import epoch_seconds
from launcher.manifests.kinds import JobKind
from launcher.manifests.resources import Manifest, Resource

_GROUP = "kueue.x-k8s.io"
_JOB_UID_LABEL = f"{_GROUP}/job-uid"
_WORKLOAD_DELAY_SECONDS = 10
# Words of Kueue's messages, and what to do about them. A message that has none of them is still shown.
_ADVICE = {
    "doesn't exist": "Check cluster.queue.",
    "maximum capacity": "The job is larger than the queue's whole quota: ask for less, or use another queue.",
}


def kueue_resource(cluster: Kubernetes, kind: str) -> Resource | None:
    """Returns one of Kueue's resources in the API version that the cluster prefers, or None without Kueue."""
    version = cluster.preferred_version(_GROUP)
    return Resource(version, kind, f"{kind.lower()}s") if version else None


def why_queued(job: ClusterJob, found: Manifest, queue: str) -> str:
    """Returns the reason why a suspended job with a queue's label has not started."""
    waits = f"The job waits in the Kueue queue {queue}"
    not_yet = f"{waits}, which has not admitted it yet."
    try:
        resource = kueue_resource(job.cluster, "Workload")
        if resource is None:
            return f"The job names the Kueue queue {queue}, but the cluster has no Kueue. Remove cluster.queue."
        workloads = job.cluster.find(resource, {_JOB_UID_LABEL: found["metadata"]["uid"]})
    except Rejected:
        return f"{not_yet} To see why, you need the right to list workloads, which the Role podtrain-submitter gives."
    if not workloads:
        is_new = time.time() - epoch_seconds(found["metadata"]["creationTimestamp"]) < _WORKLOAD_DELAY_SECONDS
        return not_yet if is_new else f"Kueue has not taken the job: it has no Workload. {setting_advice(job.kind)}"
    said = " ".join(_messages(workloads[0].get("status", {})))
    advice = [text for words, text in _ADVICE.items() if words in said]
    return " ".join([f"{waits}. Kueue says: {said}", *advice]) if said else not_yet


def setting_advice(kind: JobKind) -> str:
    """Names the setting by which Kueue manages a kind of job."""
    setting = f"lists {kind.kueue_framework} in its setting integrations.frameworks"
    if kind.is_kueue_default:
        return f"Ask whether Kueue runs, covers this namespace, and {setting}."
    return (
        f"Kueue manages a {kind.resource.kind} only if it {setting}, and by default it does not. "
        "Have that changed, or set cluster.kind to job or trainjob."
    )


def _messages(status: Manifest) -> list[str]:
    """Returns why a Workload was evicted, why it has no quota, and what its admission checks wait for."""
    conditions = {(each["type"], each["status"]): each for each in status.get("conditions", [])}
    telling = [conditions.get(("Evicted", "True"), {}), conditions.get(("QuotaReserved", "False"), {})]
    telling += [check for check in status.get("admissionChecks", []) if check["state"] != "Ready"]
    sentences = (" ".join(each["message"].split()).rstrip(".") + "." for each in telling if each.get("message"))
    return list(dict.fromkeys(sentences))
