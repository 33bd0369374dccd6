"""Finds the run folder and the job that a RUN argument names. No code that a file names is imported."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar, get_args

from launcher.actions.jobs.guard import Guard, owner_of
from launcher.cluster.credentials import is_configured
from launcher.manifests.names import ENDPOINT_ANNOTATION, JOB_LABEL, KIND_LABEL, OUTPUT_ANNOTATION, job_name
from launcher.manifests.owners import owner_problem
from train_entry.config.cluster import KindName
from train_entry.config.document import Document, text_at
from train_entry.config.reading import read_document
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import Status
from train_entry.runs.weights.model_card import CARD
from train_entry.storage import Location

if TYPE_CHECKING:
    from launcher.cluster.client import Kubernetes
    from launcher.cluster.jobs import ClusterJob
    from launcher.manifests.site import Site
    from train_entry.commands.models import ModelRequest, Step

T = TypeVar("T")

_JOB = re.compile(rf"((?P<kind>{'|'.join(get_args(KindName))})/(?P<namespace>[-a-z0-9]+)/)?(?P<name>\w[\w .+=-]*)")
_WHAT_RUN_IS = "RUN is an output folder or URL, an experiment file, or a job's name."


@dataclass(frozen=True)
class LocatedRun:
    """What a RUN argument says of a run: its output, and perhaps its job."""

    output: Location
    job: "ClusterJob | None" = None
    """The job, if RUN was a job's name."""
    name: str | None = None
    """The experiment's name, if RUN was its file."""
    namespace: str | None = None
    """The experiment's `cluster.namespace`, if RUN was its file."""
    owner: str | None = None
    """Who submitted the job, if RUN was a job's name."""

    def stored_status(self) -> Status | None:
        """Returns the status in the run folder, or None if there is no run yet."""
        folder = RunFolder(self.output)
        return folder.status() if folder.exists() else None

    def existing_folder(self) -> RunFolder:
        """Returns the run folder. Raises `InputError` if there is no run."""
        folder = RunFolder(self.output)
        if folder.exists():
            return folder
        if self.job:
            raise InputError(f"The job {self.job.reference} has no run at {self.output} that this machine can see.")
        raise InputError(f"There is no run at {self.output}. {_WHAT_RUN_IS}")


@dataclass
class Locator:
    """A resolver of RUN arguments, which asks the cluster only what they leave open."""

    overrides: Mapping[str, Any]
    context: str | None = None
    namespace: str | None = None
    needs_cluster: bool = False
    """Whether a cluster that is missing or does not answer is an error."""

    def __post_init__(self) -> None:
        self._may_ask = self.needs_cluster or self.context is not None or is_configured()
        self._connected: Kubernetes | None = None

    def locate(self, run: str) -> LocatedRun:
        """Resolves an output folder or URL, an experiment file, or a job's name."""
        location = self.with_endpoint(run)
        kind = location.kind()
        if kind == "file":
            return self._locate_file(run, location)
        named = _JOB.fullmatch(run)
        # A folder of data or code may well have the experiment's name.
        is_result = kind == "directory" and (RunFolder(location).exists() or (location / CARD).exists())
        if named and self._may_ask and not is_result and not run.endswith((".yaml", ".yml")):
            return self._locate_job(named["name"], named["kind"], named["namespace"])
        return LocatedRun(location)

    def root(self, root: str | None) -> Location:
        """Resolves the ROOT argument of the verbs that work on many runs."""
        if root is None and (site := self._site_if_possible()):
            root = site.shared_root
        return self.with_endpoint(root or "runs")

    def own_root(self, root: str | None) -> Location | None:
        """Returns the folder in which a run with no owner counts as the user's. All users share the site's root."""
        if root is None and (site := self._site_if_possible()) and site.shared_root:
            own = self.if_possible(lambda: site.own_root)
            return self.with_endpoint(own) if own else None
        return self.with_endpoint(root or "runs")

    def guard(self, force: bool) -> Guard:
        """Returns the guard of the namespace, which asks the cluster only if it must and may."""
        return Guard(
            lambda: self.if_possible(lambda: self.cluster().user()),
            lambda: bool(self.if_possible(lambda: self.cluster().site().is_guarded)),
            force,
        )

    def may_have_active_job(self, run: RunFolder, status: Status) -> bool:
        """Returns False only if the run never had a job, or the cluster says that none would start it again."""

        def is_idle() -> bool:
            job = self.job_of(LocatedRun(run.root), status)
            return job is not None and job.get_if_unpaused() is None

        return status.job is not None and not self.if_possible(is_idle)

    def run_folder(self, run: str) -> RunFolder:
        return self.locate(run).existing_folder()

    def model(self, run: str) -> Location:
        """Returns the location of a run, or of a model folder that came from one."""
        located = self.locate(run)
        is_model = located.output.kind() == "directory" and (located.output / CARD).exists()
        return located.output if is_model else located.existing_folder().root

    def model_request(self, run: str, model: str | None, step: "Step | None") -> "ModelRequest":
        """Returns the request for a run's model, or for `model` with the experiment file `run`."""
        from train_entry.commands.models import ModelRequest

        root = Location(run) if model else self.model(run)
        return ModelRequest(
            run=root.url, endpoint=root.endpoint, overrides=dict(self.overrides), model=model, step=step
        )

    def job_of(self, located: LocatedRun, stored: Status | None) -> "ClusterJob | None":
        """Returns the job that writes the run, or that last did."""
        if located.job or not self._may_ask:
            return located.job
        is_local_run = stored is not None and stored.job is None and located.output.is_local
        if located.name and not is_local_run:
            named = self._find_job(located.name, None, located.namespace)
            if named and named.output.url == located.output.url:
                return named.job
        if stored is None or stored.job is None:
            return None
        from launcher.cluster.jobs import ClusterJob
        from launcher.manifests.kinds.registry import KINDS

        return ClusterJob(self.cluster(), stored.job, located.output) if stored.job.kind in KINDS else None

    def cluster(self, namespace: str | None = None) -> "Kubernetes":
        """Returns a client in the command line's namespace, else in `namespace`, else in the context's."""
        from launcher.cluster.client import Kubernetes

        if self._connected is None:
            self._connected = Kubernetes.connect(self.context, self.namespace, retry=self.needs_cluster)
        return self._connected.in_namespace(namespace) if namespace and not self.namespace else self._connected

    def if_possible(self, ask: Callable[[], T]) -> T | None:
        """Returns what `ask` does, or None if there is no cluster or it fails and is not needed."""
        if not self._may_ask:
            return None
        try:
            return ask()
        except PodtrainError as error:
            if self.needs_cluster:
                raise
            self._may_ask = False
            log.warning("Going on without the cluster. %s", error)
            return None

    def with_endpoint(self, text: str) -> Location:
        """Gives a URL within the site's root the site's address of the store, unless the user has named one."""
        endpoint = self.overrides.get("storage.endpoint_url")
        location = Location.parse(text, endpoint)
        is_s3 = location.url.startswith("s3://")
        if is_s3 and not (endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3")):
            site = self._site_if_possible()
            if site and site.shared_root and f"{location.url}/".startswith(f"{site.shared_root}/"):
                return Location(location.url, site.endpoint)
        return location

    def _site_if_possible(self, namespace: str | None = None) -> "Site | None":
        return self.if_possible(lambda: self.cluster(namespace).site())

    def _locate_file(self, run: str, file: Location) -> LocatedRun:
        document, base = read_document(run if file.is_local else file, self.overrides)
        own, namespace = output_of(document, base), namespace_of(document)
        name = str(document.values["name"]) if "name" in document.values else None
        has_output = "output" in document.values
        is_here = own.is_local and RunFolder(own).exists()
        if not self._may_ask or (has_output and (own.is_local or own.endpoint)):
            return LocatedRun(own, None, name, namespace)
        site = self._site_if_possible(namespace) if has_output or is_here else self.cluster(namespace).site()
        if site:
            site.apply_defaults(document)
        with_site = LocatedRun(output_of(document, base), None, name, namespace)
        if not is_here or self.needs_cluster or with_site.output.url == own.url:
            return with_site
        # With no `output`, the file stands for one run on this machine and another on the cluster.
        if (on_cluster := self.if_possible(with_site.stored_status)) is None:
            return LocatedRun(own)
        here = RunFolder(own).status()
        is_newer = here is None or on_cluster.state == "pending" or on_cluster.updated >= here.updated
        chosen, other = (with_site, LocatedRun(own)) if is_newer else (LocatedRun(own), with_site)
        log.info("Using %s. This experiment has an older run too, in %s.", chosen.output, other.output)
        return chosen

    def _locate_job(self, name: str, kind: str | None, namespace: str | None) -> LocatedRun:
        named = self._find_job(name, kind, namespace)
        # A bare name means the user's own run, even when somebody else's job has taken the name since.
        if named and (kind or named.owner is None or named.owner == self.cluster(namespace).user()):
            return named
        site, endpoint = self.cluster(namespace).site(), self.overrides.get("storage.endpoint_url")
        if named and site.has_user_folders and owner_problem(self.cluster(namespace).user()):
            return named  # such a user has no folder of their own
        if site.output_root:
            output = Location.parse(f"{site.output_root}/{name}", endpoint or site.endpoint)
            if not (named and named.output == output) and RunFolder(output).exists():
                return LocatedRun(output)
        if named:
            return named
        raise InputError(
            f"There is no run at {Location.parse(name)}, and the namespace {self.cluster(namespace).namespace} has no "
            f"job named {name}. If the job was deleted, name its output. {_WHAT_RUN_IS}"
        )

    def _find_job(self, name: str, kind: str | None, namespace: str | None) -> LocatedRun | None:
        from launcher.cluster.jobs import find_jobs

        labels = {JOB_LABEL: job_name(name)} | ({KIND_LABEL: kind} if kind else {})
        if not (jobs := find_jobs(self.cluster(namespace), labels)):
            return None
        job, manifest = jobs[-1]
        annotations = manifest["metadata"].get("annotations", {})
        if OUTPUT_ANNOTATION not in annotations:
            raise InputError(f"The job {job.reference} has lost its annotation {OUTPUT_ANNOTATION}. Name its output.")
        endpoint = self.overrides.get("storage.endpoint_url") or annotations.get(ENDPOINT_ANNOTATION)
        return LocatedRun(Location.parse(annotations[OUTPUT_ANNOTATION], endpoint), job, owner=owner_of(manifest))


def output_of(document: Document, base: Location | None) -> Location:
    """Returns the output that an experiment's document names or implies, without loading the experiment."""
    endpoint = text_at(document.values, "storage", "endpoint_url")
    if "output" in document.values:
        in_file = ("output",) in document.lines and not document.is_overridden(("output",))
        return Location.parse(str(document.values["output"]), endpoint, base if in_file else None)
    if "name" not in document.values:
        raise document.error(("name",), "this key is required. Add it.")
    return Location.parse(f"runs/{document.values['name']}", endpoint)


def namespace_of(document: Document) -> str | None:
    """Returns the `cluster.namespace` of an experiment's document."""
    return text_at(document.values, "cluster", "namespace")
