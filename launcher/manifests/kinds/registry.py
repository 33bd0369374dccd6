"""Defines the values of `cluster.kind`. A new kind of job is a module beside this one and an entry in `KINDS`."""

from collections.abc import Callable
from dataclasses import dataclass

from launcher.manifests.kinds import indexed_job, pytorchjob, trainjob
from launcher.manifests.resources import JOB, PYTORCHJOB, TRAINING_RUNTIME, TRAINJOB, Manifest, Resource
from train_entry.config.experiment import Experiment


@dataclass(frozen=True)
class JobKind:
    """The resource types and the functions that differ between one kind of job and another."""

    resource: Resource
    build: Callable[[Experiment, Manifest], list[Manifest]]
    """Takes the experiment and the job's metadata, and returns the job, after its runtime if it has one."""
    template_in: Callable[[Manifest], Manifest]
    """Returns the pod template in the runtime or, without one, in the job."""
    node_rank: Callable[[Manifest], int]
    """Returns a pod's node rank."""
    node_count: Callable[[Manifest], int]
    """Returns a job's number of nodes."""
    success_condition: str
    """The type of the condition that a job gets when it succeeds."""
    kueue_framework: str
    """The kind's name in Kueue's setting `integrations.frameworks`."""
    is_kueue_default: bool = True
    """Whether Kueue manages this kind with its default settings."""
    operator: str | None = None
    """The operator that a cluster must have installed."""
    runtime: Resource | None = None
    """The type of a second object that holds the pod template. It has the job's name."""
    suspend_in: str | None = None
    """The part of the spec that has `suspend`, if not the spec itself."""

    @property
    def kueue_advice(self) -> str:
        """A sentence that names the setting by which Kueue manages this kind."""
        setting = f"lists {self.kueue_framework} in its setting integrations.frameworks"
        if self.is_kueue_default:
            return f"Ask whether Kueue runs, covers this namespace, and {setting}."
        return (
            f"Kueue manages a {self.resource.kind} only if it {setting}, and by default it does not. "
            "Have that changed, or set cluster.kind to job or trainjob."
        )

    def job_in(self, manifests: list[Manifest]) -> Manifest:
        """Returns the job itself from among the manifests that `build` made."""
        return next(manifest for manifest in manifests if manifest["kind"] == self.resource.kind)

    def find_pod_template(self, manifests: list[Manifest]) -> Manifest | None:
        """Returns the pod template, or None if the object that holds it is not among the manifests."""
        holder = (self.runtime or self.resource).first_in(manifests)
        return self.template_in(holder) if holder else None

    def final_condition(self, job: Manifest) -> Manifest | None:
        """Returns the condition that the job ended with, or None while it is active."""
        conditions = job.get("status", {}).get("conditions") or []
        final_types = (self.success_condition, "Failed")
        return next((each for each in conditions if each["type"] in final_types and each["status"] == "True"), None)

    def is_suspended(self, job: Manifest) -> bool:
        spec = job["spec"].get(self.suspend_in, {}) if self.suspend_in else job["spec"]
        return bool(spec.get("suspend"))

    def suspension(self, suspend: bool = True) -> Manifest:
        """Returns the patch that suspends a job, or lets it go on."""
        return {"spec": {self.suspend_in: {"suspend": suspend}} if self.suspend_in else {"suspend": suspend}}


KINDS = {
    "pytorchjob": JobKind(
        resource=PYTORCHJOB,
        build=pytorchjob.build,
        template_in=pytorchjob.template_in,
        node_rank=pytorchjob.node_rank,
        node_count=pytorchjob.node_count,
        success_condition="Succeeded",
        kueue_framework="kubeflow.org/pytorchjob",
        is_kueue_default=False,
        operator="the Kubeflow training operator (v1.9)",
        suspend_in="runPolicy",
    ),
    "job": JobKind(
        resource=JOB,
        build=indexed_job.build,
        template_in=indexed_job.template_in,
        node_rank=indexed_job.node_rank,
        node_count=indexed_job.node_count,
        success_condition="Complete",
        kueue_framework="batch/job",
    ),
    "trainjob": JobKind(
        resource=TRAINJOB,
        build=trainjob.build,
        template_in=trainjob.template_in,
        node_rank=indexed_job.node_rank,
        node_count=trainjob.node_count,
        success_condition="Complete",
        kueue_framework="trainer.kubeflow.org/trainjob",
        operator="Kubeflow Trainer (v2.2 or later)",
        runtime=TRAINING_RUNTIME,
    ),
}
