"""Creates, reads, suspends and deletes one job, with its pods, its runtime and the other objects that it owns."""

import contextlib
import shlex
import time
from collections.abc import Callable, Iterable, Mapping

from launcher.cluster.client import Kubernetes
from launcher.cluster.pods import PodState
from launcher.errors import Rejected
from launcher.manifests.arrival import stamp_creation
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.kinds.trainjob import child_job_name
from launcher.manifests.names import (
    APP,
    APP_LABEL,
    ENDING_ANNOTATION,
    JOB_LABEL,
    OUTPUT_ANNOTATION,
    job_labels,
    job_name,
)
from launcher.manifests.resources import JOB, POD, TRAINING_RUNTIME, TRAINJOB, Manifest, Resource
from launcher.queues.base import Queue
from launcher.queues.registry import objects_for, queue_of
from train_entry.config.document import merged
from train_entry.config.experiment import Experiment
from train_entry.errors import InputError, PodtrainError, Refused, listed
from train_entry.runs.starting.inputs import canonical_url
from train_entry.runs.status import JobReference
from train_entry.storage import Location

_SLACK_SECONDS = 60
CACHE_LAG_SECONDS = 15
"""The webhooks for TrainJobs look for a TrainJob's runtime in a cache, which may lag by this long."""
_POLL_SECONDS = 0.3


class ClusterJob:
    """A handle on the job of one kind and name, whether or not it exists."""

    def __init__(self, cluster: Kubernetes, reference: JobReference, output: Location | None = None) -> None:
        """With `output`, a job that has since taken the name for another run counts as absent."""
        self.reference = reference
        self._output = output
        self.kind = KINDS[reference.kind]
        self.cluster = cluster.in_namespace(reference.namespace)

    def command(self, verb: str, output: Location | None = None) -> str:
        """Returns the command line that applies a verb to this job. Once the job is deleted, it needs the `output`."""
        words = ["podtrain", verb, output.url if output else self.reference.name, "-n", self.reference.namespace]
        if self.cluster.context:
            words += ["--context", self.cluster.context]
        if output and output.endpoint:
            words += ["--set", f"storage.endpoint_url={output.endpoint}"]
        return shlex.join(words)

    def get(self) -> Manifest | None:
        """Returns the job, or None if it does not exist or podtrain did not make it."""
        return self._get_if_ours(self.kind.resource)

    def get_if_active(self) -> Manifest | None:
        """Returns the job, unless it has ended or is being deleted."""
        manifest = self.get()
        return manifest if manifest and self.is_active(manifest) else None

    def is_active(self, manifest: Manifest) -> bool:
        return not (self.kind.final_condition(manifest) or "deletionTimestamp" in manifest["metadata"])

    def get_if_unpaused(self) -> Manifest | None:
        """Returns the job if it is active and not paused, so that it trains or will with no help."""
        manifest = self.get_if_active()
        return None if manifest is None or self.is_paused(manifest) else manifest

    def is_paused(self, manifest: Manifest) -> bool:
        """Returns whether a person has suspended the job. A queue, too, may hold a job by suspending it."""
        return self.kind.is_suspended(manifest) and not queue_of(manifest).holds_job(is_suspended=True)

    def queue(self, manifest: Manifest, pods: Iterable[Manifest] = ()) -> Queue:
        """Returns the job's queue, which only its pods or its runtime may name."""
        if (queue := queue_of(manifest, *pods)) or not self.kind.runtime:
            return queue
        runtime = self._get_if_ours(self.kind.runtime)
        return queue_of(runtime) if runtime else queue

    def pods(self) -> list[Manifest]:
        """Returns the job's pods, oldest first."""
        pods = self.cluster.find(POD, job_labels(self.reference.name, self.reference.kind))
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def objects(self) -> list[Manifest]:
        """Returns the job, its runtime and what it has for its queue, as far as they exist.

        The job does not own the last two if kubectl or Helm made them, and a successor's pods must not meet them.
        """
        found = [self._get_if_ours(resource) for resource in (self.kind.resource, self.kind.runtime) if resource]
        with contextlib.suppress(Rejected):  # a user who may not read them has made none
            found += [self._get_if_ours(*each) for each in objects_for(self.reference.kind, self.reference.name)]
        return [manifest for manifest in found if manifest]

    def check_kind_is_served(self) -> None:
        if self.kind.operator and not self.cluster.serves(self.kind.resource):
            raise InputError(
                f"This cluster has no {self.kind.resource.kind} resource. Install {self.kind.operator}, "
                "or use --set cluster.kind=job, which needs no operator."
            )

    def check_can_create(self, manifests: list[Manifest]) -> None:
        """Sends the manifests as a dry run, and refuses names that somebody else's objects have."""
        for manifest in manifests:
            resource, name = Resource.of(manifest), manifest["metadata"]["name"]
            if (resource, name) in objects_for(self.reference.kind, self.reference.name):
                continue  # the queue's own check knows what their refusal means
            existing = self.cluster.get(resource, name)
            if existing and not _is_ours(existing):
                raise Refused(
                    f"The namespace {self.reference.namespace} has a {manifest['kind']} named {name} "
                    "that podtrain did not make. Give the experiment another name."
                )
            try:
                self.cluster.create(manifest, dry_run=True)
            except Rejected as error:
                # A name is seen to be taken only once all else has passed. And a dry run leaves no runtime for
                # the webhooks to find.
                if error.status != 409 and not _may_lack_runtime(manifest, error):
                    raise

    def remove(self, objects: list[Manifest]) -> None:
        """Deletes objects, and waits for the pods to go too, as one may still be storing a checkpoint."""
        self._delete(objects)
        self._wait_until_gone(lambda: [*self.pods(), *self.objects(), *self.child_jobs()])

    def discard(self, manifest: Manifest) -> None:
        """Deletes this very job and its objects, and does not wait. A job that has since taken the name stays."""
        objects = self.objects()
        if manifest["metadata"]["uid"] not in (each["metadata"]["uid"] for each in objects):
            raise Rejected(f"The job {self.reference} was deleted or replaced just now.", 409)
        self._delete(objects)

    def suspend(self, manifest: Manifest) -> None:
        """Suspends the job, and waits for its pods to store a checkpoint and end."""
        self.set_suspended(manifest, True)
        self._wait_until_gone(lambda: [pod for pod in self.pods() if PodState.of(pod).is_live])

    def set_suspended(self, manifest: Manifest, suspend: bool) -> None:
        same_uid = {"metadata": {"uid": manifest["metadata"]["uid"]}}
        self.cluster.patch(self.kind.resource, self.reference.name, same_uid | self.kind.suspension(suspend))

    def conclude(self, manifest: Manifest, succeeded: bool) -> bool:
        """Stores the job's final condition in its controller's place. Returns False if that is not possible."""
        if not self.kind.heeds_conditions:
            return False
        now, final = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime()), self.kind.ending_condition(succeeded)
        earlier = [each for each in manifest.get("status", {}).get("conditions") or [] if each["type"] != "Running"]
        conditions = [*earlier, final | {"lastUpdateTime": now, "lastTransitionTime": now}]
        unchanged = {"metadata": {"resourceVersion": manifest["metadata"]["resourceVersion"]}}
        status = {"status": {"conditions": conditions, "completionTime": now}}
        try:
            self.cluster.patch(self.kind.resource, self.reference.name, unchanged | status, "status")
        except Rejected as error:
            if error.status != 403:
                raise
            return False
        return True

    def note_ending(self, manifest: Manifest, succeeded: bool) -> None:
        """Annotates a job that was just suspended, so that it counts as ended from now on."""
        if suspended := self.get():
            note = {ENDING_ANNOTATION: self.kind.ending_note(suspended, succeeded)}
            changes = {"metadata": {"uid": manifest["metadata"]["uid"], "annotations": note}}
            self.cluster.patch(self.kind.resource, self.reference.name, changes)

    def create(self, manifests: list[Manifest]) -> str:
        """Creates the objects and returns the job's uid. The job owns the others, so they go with it."""
        for template in self.kind.pod_templates(manifests):
            stamp_creation(template)
        job, runtime = self.kind.job_in(manifests), TRAINING_RUNTIME.first_in(manifests)
        created: list[Manifest] = []
        try:
            if runtime:
                _wait_until_runtime_is_forgotten(self.cluster, job)
                created.append(self.cluster.create(runtime))
            job = _create_when_accepted(self.cluster, job)
            created.append(job)
            if runtime:
                self.cluster.patch(TRAINING_RUNTIME, self.reference.name, _owned_by(job))
            self.add_dependents(job, manifests)
        except PodtrainError:
            self._roll_back(created)  # a job whose pods cannot reach each other would wait for ever
            raise
        uid: str = job["metadata"]["uid"]
        return uid

    def _roll_back(self, created: list[Manifest]) -> None:
        """Deletes what a failed `create` made, and waits for it to go. Another submission's objects stay."""
        uids = {manifest["metadata"]["uid"] for manifest in created}

        def remaining() -> list[Manifest]:
            found = (self.cluster.get(Resource.of(manifest), manifest["metadata"]["name"]) for manifest in created)
            return [manifest for manifest in found if manifest and manifest["metadata"]["uid"] in uids]

        self._delete(created)
        with contextlib.suppress(PodtrainError):  # the error to report is that of the creation
            self._wait_until_gone(remaining)

    def add_dependents(self, job: Manifest, manifests: list[Manifest]) -> None:
        """Creates the objects that the job owns and still lacks, such as its NetworkPolicy."""
        for manifest in manifests:
            if Resource.of(manifest) not in (self.kind.resource, self.kind.runtime):
                self._add_dependent(job, manifest)

    def _add_dependent(self, job: Manifest, manifest: Manifest) -> None:
        resource, name = Resource.of(manifest), manifest["metadata"]["name"]

        def of_an_earlier_job() -> list[Manifest]:
            found = self.cluster.get(resource, name)
            owners = {owner["uid"] for owner in found["metadata"].get("ownerReferences", [])} if found else set()
            return [found] if found and owners - {job["metadata"]["uid"]} else []

        self._wait_until_gone(of_an_earlier_job)
        if self.cluster.get(resource, name) is None:  # one that kubectl made is the same
            self.cluster.create(merged(manifest, _owned_by(job)))

    def child_jobs(self) -> list[Manifest]:
        """Returns the Job under a TrainJob. It outlives the JobSet, whose ending a successor would take for its own."""
        if self.kind.resource != TRAINJOB:
            return []
        with contextlib.suppress(Rejected):  # a user who may not read Jobs waits only for the pods
            child = self.cluster.get(JOB, child_job_name(self.reference.name))
            if child and child["spec"]["template"]["metadata"]["labels"].get(JOB_LABEL) == self.reference.name:
                return [child]
        return []

    def _delete(self, objects: list[Manifest]) -> None:
        for manifest in objects:
            self.cluster.delete(Resource.of(manifest), manifest)

    def _get_if_ours(self, resource: Resource, name: str | None = None) -> Manifest | None:
        manifest = self.cluster.get(resource, name or self.reference.name)
        if manifest is None or not _is_ours(manifest):
            return None
        return None if self._output and not writes_to(manifest, self._output) else manifest

    def _wait_until_gone(self, remaining: Callable[[], list[Manifest]]) -> None:
        started = time.monotonic()
        grace = 0
        while left := remaining():
            grace = max(grace, *(manifest["spec"].get("terminationGracePeriodSeconds", 0) for manifest in left))
            if time.monotonic() - started > grace + _SLACK_SECONDS:
                names = listed(manifest["metadata"]["name"] for manifest in left)
                raise PodtrainError(f"Parts of the job {self.reference} are not gone yet: {names}. Is a node down?")
            time.sleep(0.5)


def job_reference(experiment: Experiment, cluster: Kubernetes) -> JobReference:
    """Returns the job that an experiment has on a cluster."""
    return JobReference(
        kind=experiment.cluster_config.kind, namespace=cluster.namespace, name=job_name(experiment.name)
    )


def find_jobs(cluster: Kubernetes, labels: Mapping[str, str] | None = None) -> list[tuple[ClusterJob, Manifest]]:
    """Returns podtrain's jobs, oldest first, of every kind that the cluster has and the user may list."""
    jobs, refusals = [], []
    for name, kind in KINDS.items():
        try:
            items = cluster.find(kind.resource, {APP_LABEL: APP, **(labels or {})})
        except Rejected as error:
            if error.status not in (403, 404):
                raise
            refusals.append(error)
            continue
        for manifest in items:
            metadata = manifest["metadata"]
            # Trainer's own Jobs may inherit the labels, under another name.
            if metadata["labels"].get(JOB_LABEL) == metadata["name"]:
                reference = JobReference(kind=name, namespace=cluster.namespace, name=metadata["name"])
                jobs.append((ClusterJob(cluster, reference), manifest))
    if len(refusals) == len(KINDS):
        raise min(refusals, key=lambda error: error.status)
    return sorted(jobs, key=lambda pair: pair[1]["metadata"]["creationTimestamp"])


def output_of_job(manifest: Manifest) -> str | None:
    output: str | None = manifest["metadata"].get("annotations", {}).get(OUTPUT_ANNOTATION)
    return output


def writes_to(manifest: Manifest, output: Location) -> bool:
    """Returns whether a job belongs to the run in `output`. One that has lost its annotation may."""
    own = output_of_job(manifest)
    return not own or canonical_url(Location(own)) == canonical_url(output)


def _may_lack_runtime(manifest: Manifest, error: Rejected) -> bool:
    """Returns whether a refusal may be only for want of a TrainJob's runtime.

    Each webhook has its own wording, so any refusal counts that comes from a webhook named for TrainJobs. A site's own
    policy webhook counts only if it speaks of the runtime.
    """
    if manifest["kind"] != TRAINJOB.kind or error.webhook is None:
        return False
    return "trainjob" in error.webhook or "runtime" in str(error).lower()


def _wait_until_runtime_is_forgotten(cluster: Kubernetes, trainjob: Manifest) -> None:
    """Waits until the webhooks no longer find a deleted runtime of the same name.

    Trainer builds the pods from its cache, so it could otherwise give the new job the experiment of the old one.
    """
    deadline = time.monotonic() + CACHE_LAG_SECONDS
    while time.monotonic() < deadline:
        try:
            cluster.create(trainjob, dry_run=True)
        except Rejected:
            return
        time.sleep(_POLL_SECONDS)


def _create_when_accepted(cluster: Kubernetes, manifest: Manifest) -> Manifest:
    """Creates an object. A TrainJob is tried again until the webhooks have seen its runtime."""
    deadline = time.monotonic() + CACHE_LAG_SECONDS
    while True:
        try:
            return cluster.create(manifest)
        except Rejected as error:
            if not _may_lack_runtime(manifest, error) or time.monotonic() > deadline:
                raise
        time.sleep(_POLL_SECONDS)


def _owned_by(job: Manifest) -> Manifest:
    """Returns the patch that makes an object go with the job."""
    owner = {key: job[key] for key in ("apiVersion", "kind")} | {key: job["metadata"][key] for key in ("name", "uid")}
    return {"metadata": {"ownerReferences": [owner]}}


def _is_ours(manifest: Manifest) -> bool:
    return bool(manifest["metadata"].get("labels", {}).get(APP_LABEL) == APP)
