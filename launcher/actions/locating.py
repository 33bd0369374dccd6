"""From a RUN argument to its run folder and its job. No code that a file names is imported."""

import os
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from launcher.cluster.credentials import is_configured
from launcher.manifests.names import ENDPOINT_ANNOTATION, JOB_LABEL, KIND_LABEL, OUTPUT_ANNOTATION, job_name
from train_entry.config.document import Document
from train_entry.config.reading import read_document
from train_entry.console import log
from train_entry.errors import InputError, PodtrainError
from train_entry.runs.folder import RunFolder
from train_entry.runs.model_card import CARD
from train_entry.runs.status import Status
from train_entry.storage import Location

if TYPE_CHECKING:
    from launcher.cluster.client import Kubernetes
    from launcher.cluster.jobs import ClusterJob
    from launcher.manifests.site import Site

T = TypeVar("T")

_JOB = re.compile(r"((?P<kind>job|pytorchjob|trainjob)/(?P<namespace>[-a-z0-9]+)/)?(?P<name>\w[\w .+=-]*)")
_WHAT_RUN_IS = "RUN is an output folder or URL, an experiment file, or a job's name."


@dataclass(frozen=True)
class Located:
    output: Location
    job: "ClusterJob | None" = None
    """If RUN named it."""
    name: str | None = None
    namespace: str | None = None
    """Of the experiment, if RUN was its file."""

    def stored_status(self) -> Status | None:
        folder = RunFolder(self.output)
        return folder.status() if folder.exists() else None

    def existing(self) -> RunFolder:
        folder = RunFolder(self.output)
        if folder.exists():
            return folder
        if self.job:
            raise InputError(f"The job {self.job.reference} has no run at {self.output} that this machine can see.")
        raise InputError(f"There is no run at {self.output}. {_WHAT_RUN_IS}")


class Locator:
    """Asks the cluster only what the arguments leave open. Unless `needs_cluster`, it can do without one."""

    def __init__(
        self,
        overrides: Mapping[str, Any],
        context: str | None = None,
        namespace: str | None = None,
        needs_cluster: bool = False,
    ) -> None:
        self.overrides = overrides
        self._context = context
        self._namespace = namespace
        self._needs_cluster = needs_cluster
        self._may_ask = needs_cluster or context is not None or is_configured()
        self._connected: Kubernetes | None = None

    def locate(self, run: str) -> Located:
        endpoint = self.overrides.get("storage.endpoint_url")
        location = Location.parse(run, endpoint)
        is_s3 = location.url.startswith("s3://")
        if is_s3 and not (endpoint or os.environ.get("AWS_ENDPOINT_URL") or os.environ.get("AWS_ENDPOINT_URL_S3")):
            site = self.if_possible(self._site)
            if site and site.output_root and location.url.startswith(f"{site.output_root}/"):
                location = Location(location.url, site.endpoint)
        kind = location.kind()
        if kind == "file":
            return self._of_file(run, location)
        named = _JOB.fullmatch(run)
        # A folder of data or code may well have the experiment's name.
        is_result = kind == "directory" and (RunFolder(location).exists() or (location / CARD).exists())
        if named and self._may_ask and not is_result and not run.endswith((".yaml", ".yml")):
            return self._of_job(named["name"], named["kind"], named["namespace"])
        return Located(location)

    def run_folder(self, run: str) -> RunFolder:
        return self.locate(run).existing()

    def model(self, run: str) -> Location:
        """A run, or a model folder from one."""
        located = self.locate(run)
        is_model = located.output.kind() == "directory" and (located.output / CARD).exists()
        return located.output if is_model else located.existing().root

    def job_of(self, located: Located, stored: Status | None) -> "ClusterJob | None":
        """The job that writes the run, or that last did."""
        if located.job or not self._may_ask:
            return located.job
        is_local_run = stored is not None and stored.job is None and located.output.is_local
        if located.name and not is_local_run:
            named = self._find(located.name, None, located.namespace)
            if named and named.output.url == located.output.url:
                return named.job
        if stored is None or stored.job is None:
            return None
        from launcher.cluster.jobs import ClusterJob
        from launcher.manifests.kinds import KINDS

        return ClusterJob(self.cluster(), stored.job) if stored.job.kind in KINDS else None

    def cluster(self, namespace: str | None = None) -> "Kubernetes":
        """In the namespace of the command line, else in `namespace`, else in the context's."""
        from launcher.cluster.client import Kubernetes

        if self._connected is None:
            self._connected = Kubernetes.connect(self._context, self._namespace, patient=self._needs_cluster)
        return self._connected.in_namespace(namespace) if namespace and not self._namespace else self._connected

    def if_possible(self, ask: Callable[[], T]) -> T | None:
        """For what the cluster can only add to."""
        if not self._may_ask:
            return None
        try:
            return ask()
        except PodtrainError as error:
            if self._needs_cluster:
                raise
            self._may_ask = False
            log.warning("Going on without the cluster. %s", error)
            return None

    def _site(self, namespace: str | None = None) -> "Site":
        from launcher.cluster.site import read_site

        return read_site(self.cluster(namespace))

    def _of_file(self, run: str, file: Location) -> Located:
        document, base = read_document(run if file.is_local else file, self.overrides)
        own, namespace = output_of(document, base), namespace_of(document)
        name = str(document.values["name"]) if "name" in document.values else None
        has_output = "output" in document.values
        is_here = own.is_local and RunFolder(own).exists()
        if not self._may_ask or (has_output and (own.is_local or own.endpoint)):
            return Located(own, None, name, namespace)
        site = self.if_possible(lambda: self._site(namespace)) if has_output or is_here else self._site(namespace)
        if site:
            site.lay_under(document)
        theirs = Located(output_of(document, base), None, name, namespace)
        if not is_here or self._needs_cluster or theirs.output.url == own.url:
            return theirs
        # With no `output`, the file stands for one run on this machine and another on the cluster.
        if (on_cluster := self.if_possible(theirs.stored_status)) is None:
            return Located(own)
        here = RunFolder(own).status()
        is_newer = here is None or on_cluster.state == "pending" or on_cluster.updated >= here.updated
        chosen, other = (theirs, Located(own)) if is_newer else (Located(own), theirs)
        log.info("Using %s. This experiment has an older run too, in %s.", chosen.output, other.output)
        return chosen

    def _of_job(self, name: str, kind: str | None, namespace: str | None) -> Located:
        if named := self._find(name, kind, namespace):
            return named
        site, endpoint = self._site(namespace), self.overrides.get("storage.endpoint_url")
        if site.output_root:
            output = Location.parse(f"{site.output_root}/{name}", endpoint or site.endpoint)
            if RunFolder(output).exists():
                return Located(output)
        raise InputError(
            f"There is no run at {Location.parse(name)}, and the namespace {self.cluster(namespace).namespace} has no "
            f"job named {name}. If the job was deleted, name its output. {_WHAT_RUN_IS}"
        )

    def _find(self, name: str, kind: str | None, namespace: str | None) -> Located | None:
        from launcher.cluster.jobs import find_jobs

        labels = {JOB_LABEL: job_name(name)} | ({KIND_LABEL: kind} if kind else {})
        if not (jobs := find_jobs(self.cluster(namespace), labels)):
            return None
        job, found = jobs[-1]
        annotations = found["metadata"].get("annotations", {})
        if OUTPUT_ANNOTATION not in annotations:
            raise InputError(f"The job {job.reference} has lost its annotation {OUTPUT_ANNOTATION}. Name its output.")
        endpoint = self.overrides.get("storage.endpoint_url") or annotations.get(ENDPOINT_ANNOTATION)
        return Located(Location.parse(annotations[OUTPUT_ANNOTATION], endpoint), job)


def output_of(document: Document, base: Location | None) -> Location:
    endpoint = _text_at(document, "storage", "endpoint_url")
    if "output" in document.values:
        in_file = ("output",) in document.lines and not document.is_overridden(("output",))
        return Location.parse(str(document.values["output"]), endpoint, base if in_file else None)
    if "name" not in document.values:
        raise document.error(("name",), "this key is required. Add it.")
    return Location.parse(f"runs/{document.values['name']}", endpoint)


def namespace_of(document: Document) -> str | None:
    return _text_at(document, "cluster", "namespace")


def _text_at(document: Document, section: str, key: str) -> str | None:
    values = document.values.get(section)
    value = values.get(key) if isinstance(values, dict) else None
    return value if isinstance(value, str) else None
