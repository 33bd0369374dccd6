"""One job on a cluster, with its pods and the objects that it needs."""

import contextlib
import shlex
import time
from collections.abc import Callable, Mapping

from launcher.cluster.client import Kubernetes, Rejected
from launcher.cluster.trainer_webhooks import create_when_accepted, may_lack_runtime, wait_until_runtime_is_forgotten
from launcher.manifests.kinds import KINDS
from launcher.manifests.names import APP, APP_LABEL, JOB_LABEL, job_labels, job_name
from launcher.manifests.queues import kueue_queue_of
from launcher.manifests.resources import JOB, POD, TRAINJOB, Manifest, Resource, resource_of
from launcher.manifests.trainjob import child_job_name
from train_entry.config.experiment import Experiment
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError, Refused, listed
from train_entry.runs.status import JobReference
from train_entry.storage import Location

_SLACK_SECONDS = 60


class ClusterJob:
    """The job of one kind and name, whether or not it exists."""

    def __init__(self, cluster: Kubernetes, reference: JobReference) -> None:
        self.reference = reference
        self.kind = KINDS[reference.kind]
        self.cluster = cluster.in_namespace(reference.namespace)

    def get(self) -> Manifest | None:
        """None, too, for somebody else's object of this name."""
        return self._ours(self.kind.resource)

    def get_if_active(self) -> Manifest | None:
        found = self.get()
        is_over = found is None or self.kind.ending(found) or "deletionTimestamp" in found["metadata"]
        return None if is_over else found

    def get_if_going(self) -> Manifest | None:
        """A job that trains, or will with no help."""
        found = self.get_if_active()
        return None if found is None or self.is_paused(found) else found

    def is_paused(self, found: Manifest) -> bool:
        """Suspended by a person. Kueue suspends the jobs that wait in its queues."""
        return self.kind.is_suspended(found) and not kueue_queue_of(found)

    def pods(self) -> list[Manifest]:
        """Oldest first."""
        pods = self.cluster.find(POD, job_labels(self.reference.name, self.reference.kind))
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def objects(self) -> list[Manifest]:
        """The job and its companions, as far as they exist."""
        return list(filter(None, map(self._ours, (self.kind.resource, *self.kind.companions))))

    def command(self, verb: str, output: Location | None = None) -> str:
        """Returns the command line that applies a verb to this job. Once the job is deleted, it needs the `output`."""
        words = ["podtrain", verb, output.url if output else self.reference.name, "-n", self.reference.namespace]
        if self.cluster.context:
            words += ["--context", self.cluster.context]
        if output and output.endpoint:
            words += ["--set", f"storage.endpoint_url={output.endpoint}"]
        return shlex.join(words)

    def check_kind_is_served(self) -> None:
        if self.kind.operator and not self.cluster.serves(self.kind.resource):
            raise InputError(
                f"This cluster has no {self.kind.resource.kind} resource. Install {self.kind.operator}, "
                "or use --set cluster.kind=job, which needs no operator."
            )

    def check_can_create(self, manifests: list[Manifest]) -> None:
        """Has the API server judge the manifests, and refuses names that somebody else's objects have."""
        for manifest in manifests:
            found = self.cluster.get(resource_of(manifest), self.reference.name)
            if found and not _is_ours(found):
                raise Refused(
                    f"The namespace {self.reference.namespace} has a {manifest['kind']} named {self.reference.name} "
                    "that podtrain did not make. Give the experiment another name."
                )
            try:
                self.cluster.create(manifest, dry_run=True)
            except Rejected as error:
                # A name is found to be taken only once all else has passed. And a dry run leaves no runtime for
                # the webhooks to find.
                if error.status != 409 and not may_lack_runtime(manifest, error):
                    raise

    def clear_away(self) -> None:
        """Makes room for a successor."""
        objects = self.objects()
        if self.get_if_going():
            raise Refused(f"The job {self.reference} was submitted by somebody else just now.")
        if any(found["kind"] == self.kind.resource.kind for found in objects):
            log.info("Replacing the job %s, which has stopped.", self.reference)
        self.remove(objects)

    def remove(self, objects: list[Manifest]) -> None:
        """Waits for the pods too, as one may still be storing a checkpoint."""
        for found in objects:
            self.cluster.delete(resource_of(found), found)
        self._until_none(lambda: [*self.pods(), *self.objects(), *self._child_jobs()])

    def suspend(self, found: Manifest) -> None:
        """Waits for the pods to store a checkpoint and end."""
        same = {"metadata": {"uid": found["metadata"]["uid"]}}
        self.cluster.patch(self.kind.resource, self.reference.name, same | self.kind.suspension())
        self._until_none(lambda: list(filter(is_live, self.pods())))

    def create(self, manifests: list[Manifest]) -> str:
        """Returns the job's uid. The job owns the other objects, so that deleting it removes them."""
        if self.kind.resource == TRAINJOB:
            wait_until_runtime_is_forgotten(self.cluster, self.kind.job_in(manifests))
        made: list[Manifest] = []
        try:
            for manifest in manifests:
                made.append(create_when_accepted(self.cluster, manifest))
            job = self.kind.job_in(made)
            for resource in self.kind.companions:
                self._adopt(resource, job)
        except PodtrainError:
            for found in made:  # a job without its companions would wait for ever
                self.cluster.delete(resource_of(found), found)
            raise
        uid: str = job["metadata"]["uid"]
        return uid

    def create_missing_companions(self, job: Manifest, manifests: list[Manifest]) -> None:
        """Completes a job whose submission lost the API server halfway."""
        for manifest in manifests:
            resource = resource_of(manifest)
            if resource in self.kind.companions and self._ours(resource) is None:
                self.cluster.create(manifest)
                self._adopt(resource, job)

    def _adopt(self, companion: Resource, job: Manifest) -> None:
        owner = {key: job[key] for key in ("apiVersion", "kind")}
        owner |= {key: job["metadata"][key] for key in ("name", "uid")}
        self.cluster.patch(companion, self.reference.name, {"metadata": {"ownerReferences": [owner]}})

    def _child_jobs(self) -> list[Manifest]:
        """Returns the Job under a TrainJob. It outlives the JobSet, whose ending a successor would take for its own."""
        if self.kind.resource != TRAINJOB:
            return []
        with contextlib.suppress(Rejected):  # a user who may not read Jobs waits only for the pods
            child = self.cluster.get(JOB, child_job_name(self.reference.name))
            if child and child["spec"]["template"]["metadata"]["labels"].get(JOB_LABEL) == self.reference.name:
                return [child]
        return []

    def _ours(self, resource: Resource) -> Manifest | None:
        found = self.cluster.get(resource, self.reference.name)
        return found if found and _is_ours(found) else None

    def _until_none(self, remaining: Callable[[], list[Manifest]]) -> None:
        started = time.monotonic()
        grace = 0
        while left := remaining():
            grace = max(grace, *(found["spec"].get("terminationGracePeriodSeconds", 0) for found in left))
            if time.monotonic() - started > grace + _SLACK_SECONDS:
                names = listed(found["metadata"]["name"] for found in left)
                raise PodtrainError(f"Parts of the job {self.reference} are not gone yet: {names}. Is a node down?")
            time.sleep(0.5)


def job_reference(experiment: Experiment, cluster: Kubernetes) -> JobReference:
    """Returns the job that an experiment has on a cluster."""
    return JobReference(
        kind=experiment.cluster_config.kind, namespace=cluster.namespace, name=job_name(experiment.name)
    )


def is_live(pod: Manifest) -> bool:
    return pod.get("status", {}).get("phase") not in ("Succeeded", "Failed")


def find_jobs(cluster: Kubernetes, labels: Mapping[str, str] | None = None) -> list[tuple[ClusterJob, Manifest]]:
    """Oldest first, of every kind that the cluster has and the user may list."""
    jobs, refusals = [], []
    for name, kind in KINDS.items():
        try:
            items = cluster.find(kind.resource, {APP_LABEL: APP, **(labels or {})})
        except Rejected as error:
            if error.status not in (403, 404):
                raise
            refusals.append(error)
            continue
        for found in items:
            metadata = found["metadata"]
            # Trainer's own Jobs may inherit the labels, under another name.
            if metadata["labels"].get(JOB_LABEL) == metadata["name"]:
                reference = JobReference(kind=name, namespace=cluster.namespace, name=metadata["name"])
                jobs.append((ClusterJob(cluster, reference), found))
    if len(refusals) == len(KINDS):
        raise min(refusals, key=lambda error: error.status)
    return sorted(jobs, key=lambda pair: pair[1]["metadata"]["creationTimestamp"])


def _is_ours(found: Manifest) -> bool:
    return bool(found["metadata"].get("labels", {}).get(APP_LABEL) == APP)
