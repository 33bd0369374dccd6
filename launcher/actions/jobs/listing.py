"""`list` shows a namespace's jobs as the cluster sees them. It reads no run folder, so it takes few requests."""

from collections import defaultdict
from dataclasses import dataclass

from launcher.actions.jobs.diagnosis import observe
from launcher.actions.jobs.guard import owner_of
from launcher.actions.jobs.run_state import listed_state
from launcher.cluster.client import Kubernetes
from launcher.cluster.jobs import find_jobs, output_of_job
from launcher.manifests.names import APP, APP_LABEL, JOB_LABEL, KIND_LABEL
from launcher.manifests.resources import POD


@dataclass(frozen=True)
class Entry:
    """One job's row in `list`. The fields are the keys of `list --json`."""

    name: str
    kind: str
    namespace: str
    state: str
    running: int
    nodes: int
    created: str
    output: str | None
    owner: str | None = None


def list_jobs(cluster: Kubernetes) -> list[Entry]:
    """Returns a row for each of podtrain's jobs in the namespace, oldest first."""
    jobs = find_jobs(cluster)
    if not jobs:
        return []
    running_pods = defaultdict(list)
    for pod in cluster.find(POD, {APP_LABEL: APP}, {"status.phase": "Running"}):
        labels = pod["metadata"]["labels"]
        running_pods[labels.get(JOB_LABEL), labels.get(KIND_LABEL)].append(pod)
    entries = []
    for job, manifest in jobs:
        observed = observe(job, manifest, running_pods[job.reference.name, job.reference.kind])
        entries.append(
            Entry(
                name=job.reference.name,
                kind=job.reference.kind,
                namespace=cluster.namespace,
                state=listed_state(observed),
                running=len(observed.pods),
                nodes=observed.nodes,
                created=manifest["metadata"]["creationTimestamp"],
                output=output_of_job(manifest),
                owner=owner_of(manifest),
            )
        )
    return entries
