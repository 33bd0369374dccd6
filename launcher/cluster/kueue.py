"""Reads Kueue's objects. Kueue keeps the reason why a job waits in the Workload that it makes for the job."""

from launcher.cluster.client import Kubernetes
from launcher.manifests.resources import Manifest, Resource

_GROUP = "kueue.x-k8s.io"
_JOB_UID_LABEL = f"{_GROUP}/job-uid"


def kueue_resource(cluster: Kubernetes, kind: str) -> Resource | None:
    """Returns one of Kueue's resources in the API version that the cluster prefers, or None without Kueue."""
    version = cluster.preferred_version(_GROUP)
    return Resource(version, kind) if version else None


def find_workloads(cluster: Kubernetes, job: Manifest) -> list[Manifest] | None:
    """Returns the Workloads of a job, or None if the cluster has no Kueue."""
    resource = kueue_resource(cluster, "Workload")
    return cluster.find(resource, {_JOB_UID_LABEL: job["metadata"]["uid"]}) if resource else None


def workload_messages(workload: Manifest) -> list[str]:
    """Returns why a Workload was evicted, why it has no quota, and what its admission checks wait for."""
    status = workload.get("status", {})
    conditions = {(each["type"], each["status"]): each for each in status.get("conditions", [])}
    relevant = [conditions.get(("Evicted", "True"), {}), conditions.get(("QuotaReserved", "False"), {})]
    relevant += [check for check in status.get("admissionChecks", []) if check["state"] != "Ready"]
    sentences = (" ".join(each["message"].split()).rstrip(".") + "." for each in relevant if each.get("message"))
    return list(dict.fromkeys(sentences))
