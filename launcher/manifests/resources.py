"""The types of Kubernetes object that the launcher deals with."""

from dataclasses import dataclass
from typing import Any

Manifest = dict[str, Any]


@dataclass(frozen=True)
class Resource:
    api_version: str
    kind: str
    plural: str

    @property
    def api_path(self) -> str:
        return f"/apis/{self.api_version}" if "/" in self.api_version else f"/api/{self.api_version}"

    def manifest(self, metadata: Manifest, spec: Manifest) -> Manifest:
        return {"apiVersion": self.api_version, "kind": self.kind, "metadata": metadata, "spec": spec}


POD = Resource("v1", "Pod", "pods")
SERVICE = Resource("v1", "Service", "services")
JOB = Resource("batch/v1", "Job", "jobs")
PYTORCHJOB = Resource("kubeflow.org/v1", "PyTorchJob", "pytorchjobs")


def resource_of(manifest: Manifest) -> Resource:
    return next(resource for resource in (POD, SERVICE, JOB, PYTORCHJOB) if resource.kind == manifest["kind"])
