"""The values of `cluster.kind`, and all that differs between them."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.manifests import indexed_job, pytorchjob
from launcher.manifests.resources import JOB, PYTORCHJOB, Manifest, Resource
from train_entry.config.experiment import Experiment


@dataclass(frozen=True)
class JobKind:
    resource: Resource
    build: Callable[[Experiment, Manifest], list[Manifest]]
    """From the experiment and the job's metadata to the job, followed by the objects that it needs."""
    node_of: Callable[[Manifest], int]
    """A pod's node rank."""
    success: str
    """The type of the condition that a job gets when it succeeds."""
    operator: str | None = None
    """What a cluster must have installed."""

    def ending(self, job: Manifest) -> Manifest | None:
        """The condition that the job ended with, or None while it is active."""
        conditions = job.get("status", {}).get("conditions") or []
        return next((c for c in conditions if c["type"] in (self.success, "Failed") and c["status"] == "True"), None)


KINDS = {
    "pytorchjob": JobKind(
        PYTORCHJOB, pytorchjob.build, pytorchjob.node_of, "Succeeded", "the Kubeflow training operator (v1.9)"
    ),
    "job": JobKind(JOB, indexed_job.build, indexed_job.node_of, "Complete"),
}
