"""`list`: a namespace's jobs, as the cluster sees them. It reads no run folder, so it takes few requests."""

from dataclasses import dataclass

from launcher.cluster.client import Kubernetes
from launcher.cluster.jobs import ClusterJob, find_jobs
from launcher.manifests.names import APP, APP_LABEL, JOB_LABEL, KIND_LABEL, OUTPUT_ANNOTATION
from launcher.manifests.resources import POD, Manifest


@dataclass(frozen=True)
class Entry:
    name: str
    kind: str
    namespace: str
    state: str
    running: int
    nodes: int
    created: str
    output: str | None


def list_jobs(cluster: Kubernetes) -> list[Entry]:
    jobs = find_jobs(cluster)
    pods = cluster.find(POD, {APP_LABEL: APP}, {"status.phase": "Running"}) if jobs else []
    owners = [tuple(map(pod["metadata"]["labels"].get, (JOB_LABEL, KIND_LABEL))) for pod in pods]
    entries = []
    for job, found in jobs:
        name, kind = job.reference.name, job.reference.kind
        running, metadata = owners.count((name, kind)), found["metadata"]
        state, output = _state(job, found, running), metadata.get("annotations", {}).get(OUTPUT_ANNOTATION)
        nodes, created = job.kind.size(found), metadata["creationTimestamp"]
        entries.append(Entry(name, kind, cluster.namespace, state, running, nodes, created, output))
    return entries


def _state(job: ClusterJob, found: Manifest, running: int) -> str:
    if "deletionTimestamp" in found["metadata"]:
        return "deleting"
    if ending := job.kind.ending(found):
        return "failed" if ending["type"] == "Failed" else "succeeded"
    if job.kind.is_suspended(found):
        return "suspended" if job.is_paused(found) else "queued"
    return "running" if running >= job.kind.size(found) else "pending"
