"""Maps `cluster.queue` to Kueue, which admits a job by unsuspending it, or Volcano, which gang-schedules its pods."""

from launcher.manifests.resources import Manifest
from train_entry.config.cluster import Cluster

KUEUE_LABEL = "kueue.x-k8s.io/queue-name"
KUEUE_PRIORITY_LABEL = "kueue.x-k8s.io/priority-class"
VOLCANO_ANNOTATION = "scheduling.volcano.sh/queue-name"
VOLCANO_GANG_ANNOTATION = "scheduling.volcano.sh/group-min-member"


def kueue_queue(cluster: Cluster) -> str | None:
    return cluster.queue if cluster.queue_system == "kueue" else None


def volcano_queue(cluster: Cluster) -> str | None:
    return cluster.queue if cluster.queue_system == "volcano" else None


def kueue_queue_of(job: Manifest) -> str | None:
    """Returns the Kueue queue that a job's label names, if it has one."""
    queue: str | None = job["metadata"].get("labels", {}).get(KUEUE_LABEL)
    return queue
