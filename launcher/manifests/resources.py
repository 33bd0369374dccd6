"""Defines the types of Kubernetes object that the launcher deals with."""

from dataclasses import dataclass
from typing import Any

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    """A type of Kubernetes object, with its place in the API."""

    api_version: str
    kind: str
    plural: str
    propagation: str = "Foreground"
    """Whether deletion removes the object's dependents before it, or after it (`Background`)."""

    @property
    def api_path(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def manifest(self, metadata: Manifest, spec: Manifest) -> Manifest:
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": spec}

    def first_in(self, manifests: list[Manifest]) -> Manifest | None:
        """Returns the first of the manifests that has this type, if any has."""
        return next((manifest for manifest in manifests if manifest["kind"] == self.kind), None)


POD = Resource("v1", "Pod", "pods")
SERVICE = Resource("v1", "Service", "services")
JOB = Resource("batch/v1", "Job", "jobs")
PYTORCHJOB = Resource("kubeflow.org/v1", "PyTorchJob", "pytorchjobs")
# Foreground deletion removes the runtime first. Trainer's webhook then refuses the update that would drop the
# TrainJob's finalizer, and it stays for good. Deleting such a TrainJob again, in the background, frees it.
TRAINJOB = Resource("trainer.kubeflow.org/v1alpha1", "TrainJob", "trainjobs", propagation="Background")
TRAINING_RUNTIME = Resource("trainer.kubeflow.org/v1alpha1", "TrainingRuntime", "trainingruntimes")
NETWORK_POLICY = Resource("networking.k8s.io/v1", "NetworkPolicy", "networkpolicies")
POD_GROUP = Resource("scheduling.volcano.sh/v1beta1", "PodGroup", "podgroups")
CONFIG_MAP = Resource("v1", "ConfigMap", "configmaps")
EVENT = Resource("v1", "Event", "events")
QUOTA = Resource("v1", "ResourceQuota", "resourcequotas")
SECRET = Resource("v1", "Secret", "secrets")
SERVICE_ACCOUNT = Resource("v1", "ServiceAccount", "serviceaccounts")

_CREATED = (POD, SERVICE, JOB, PYTORCHJOB, TRAINJOB, TRAINING_RUNTIME, NETWORK_POLICY)


def resource_of(manifest: Manifest) -> Resource:
    return next(resource for resource in _CREATED if resource.kind == manifest["kind"])
