"""One job on a cluster, with its pods and the objects that it needs."""

import time

from launcher.cluster.client import Kubernetes, Rejected
from launcher.manifests.kinds import KINDS
from launcher.manifests.names import APP, APP_LABEL, job_labels
from launcher.manifests.resources import POD, Manifest, resource_of
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, listed
from train_entry.runs.records import JobReference


class ClusterJob:
    """The job of one kind and name, whether or not it exists."""

    def __init__(self, cluster: Kubernetes, reference: JobReference) -> None:
        self.reference = reference
        self.kind = KINDS[reference.kind]
        self.cluster = cluster.in_namespace(reference.namespace)

    def get(self) -> Manifest | None:
        return self.cluster.get(self.kind.resource, self.reference.name)

    def get_if_active(self) -> Manifest | None:
        found = self.get()
        is_over = found is None or self.kind.ending(found) or "deletionTimestamp" in found["metadata"]
        return None if is_over else found

    def pods(self) -> list[Manifest]:
        """Oldest first."""
        pods = self.cluster.find(POD, job_labels(self.reference.name, self.reference.kind))
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    @property
    def delete_command(self) -> str:
        return f"kubectl delete {self.reference.kind} {self.reference.name} -n {self.reference.namespace}"

    def check_kind_is_served(self) -> None:
        if self.kind.operator and not self.cluster.serves(self.kind.resource):
            raise InputError(
                f"This cluster has no {self.kind.resource.kind} resource. Install {self.kind.operator}, "
                "or use --set cluster.kind=job, which needs no operator."
            )

    def check_can_create(self, manifests: list[Manifest]) -> None:
        """Has the API server judge the manifests, and refuses names that somebody else's objects have."""
        for manifest in manifests:
            found = self._namesake(manifest)
            if found and found["metadata"].get("labels", {}).get(APP_LABEL) != APP:
                raise Refused(
                    f"The namespace {self.reference.namespace} has a {manifest['kind']} named {self.reference.name} "
                    "that podtrain did not make. Give the experiment another name."
                )
            try:
                self.cluster.create(manifest, dry_run=True)
            except Rejected as error:
                if error.status != 409:  # a name is found to be taken only once all else has passed
                    raise

    def clear_away(self, manifests: list[Manifest], patience_seconds: float) -> None:
        """Removes the job that has ended. Waits for its pods too, as one may still be storing a checkpoint."""
        for manifest in manifests:
            if found := self._namesake(manifest):
                if self.get_if_active():
                    raise Refused(f"The job {self.reference} was submitted by somebody else just now.")
                self.cluster.delete(resource_of(manifest), found)
                if manifest is manifests[0]:
                    log.info("Replacing the job %s, which has ended.", self.reference)
        deadline = time.monotonic() + patience_seconds
        while left := [*self.pods(), *filter(None, map(self._namesake, manifests))]:
            if time.monotonic() > deadline:
                names = listed(found["metadata"]["name"] for found in left)
                raise PodtrainError(f"The last job {self.reference} is not gone yet: {names}. Is a node down?")
            time.sleep(0.5)

    def create(self, manifests: list[Manifest]) -> str:
        """Returns the job's uid. The job owns the other objects, so that deleting it removes them."""
        job = self.cluster.create(manifests[0])
        uid: str = job["metadata"]["uid"]
        owner = {"apiVersion": job["apiVersion"], "kind": job["kind"], "name": self.reference.name, "uid": uid}
        try:
            for manifest in manifests[1:]:
                self.cluster.create(manifest | {"metadata": manifest["metadata"] | {"ownerReferences": [owner]}})
        except PodtrainError:
            self.cluster.delete(self.kind.resource, job)  # without its Service, it would wait for ever
            raise
        return uid

    def _namesake(self, manifest: Manifest) -> Manifest | None:
        return self.cluster.get(resource_of(manifest), manifest["metadata"]["name"])
