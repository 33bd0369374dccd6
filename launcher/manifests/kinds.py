"""The values of `cluster.kind`, and all that differs between them."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.manifests import indexed_job, pytorchjob, trainjob
from launcher.manifests.resources import JOB, PYTORCHJOB, SERVICE, TRAINING_RUNTIME, TRAINJOB, Manifest, Resource
from train_entry.config.experiment import Experiment


@dataclass(frozen=True)
class JobKind:
    resource: Resource
    build: Callable[[Experiment, Manifest], list[Manifest]]
    """From the experiment and the job's metadata to the job and the objects that it needs, in order of creation."""
    node_of: Callable[[Manifest], int]
    """A pod's node rank."""
    size: Callable[[Manifest], int]
    """A job's number of nodes."""
    success: str
    """The type of the condition that a job gets when it succeeds."""
    kueue_framework: str
    """Its name in Kueue's setting `integrations.frameworks`."""
    is_kueue_default: bool = True
    """Whether Kueue manages it as shipped."""
    operator: str | None = None
    """What a cluster must have installed."""
    companions: tuple[Resource, ...] = ()
    """The other objects that `build` makes. They have the job's name."""
    suspend_in: str | None = None
    """The part of the spec that has `suspend`, if not the spec itself."""

    def job_in(self, manifests: list[Manifest]) -> Manifest:
        return next(manifest for manifest in manifests if manifest["kind"] == self.resource.kind)

    def ending(self, job: Manifest) -> Manifest | None:
        """The condition that the job ended with, or None while it is active."""
        conditions = job.get("status", {}).get("conditions") or []
        return next((c for c in conditions if c["type"] in (self.success, "Failed") and c["status"] == "True"), None)

    def is_suspended(self, job: Manifest) -> bool:
        return bool((job["spec"].get(self.suspend_in, {}) if self.suspend_in else job["spec"]).get("suspend"))

    def suspension(self) -> Manifest:
        """What to merge into a job to suspend it."""
        return {"spec": {self.suspend_in: {"suspend": True}} if self.suspend_in else {"suspend": True}}


KINDS = {
    "pytorchjob": JobKind(
        PYTORCHJOB,
        pytorchjob.build,
        pytorchjob.node_of,
        pytorchjob.size,
        "Succeeded",
        "kubeflow.org/pytorchjob",
        is_kueue_default=False,
        operator="the Kubeflow training operator (v1.9)",
        suspend_in="runPolicy",
    ),
    "job": JobKind(
        JOB, indexed_job.build, indexed_job.node_of, indexed_job.size, "Complete", "batch/job", companions=(SERVICE,)
    ),
    "trainjob": JobKind(
        TRAINJOB,
        trainjob.build,
        indexed_job.node_of,
        trainjob.size,
        "Complete",
        "trainer.kubeflow.org/trainjob",
        operator="Kubeflow Trainer (v2.2 or later)",
        companions=(TRAINING_RUNTIME,),
    ),
}
