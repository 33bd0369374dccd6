"""`doctor` checks whether this user can train in this namespace, without creating a job."""

import secrets
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any, Literal

from launcher.actions.runs.locating import namespace_of, output_of
from launcher.cluster.client import Kubernetes, Rejected
from launcher.cluster.jobs import ClusterJob
from launcher.cluster.kueue import kueue_resource
from launcher.manifests import resources
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.names import CONTAINER
from launcher.manifests.queues import kueue_queue
from launcher.manifests.resources import Resource
from launcher.manifests.site import SITE_CONFIG_MAP, Site
from train_entry.config.cluster import Cluster
from train_entry.config.problems import checked
from train_entry.config.reading import read_document
from train_entry.errors import PodtrainError, listed, suggestion
from train_entry.runs.status import JobReference
from train_entry.storage import Location

Result = Literal["ok", "failed", "unknown"]
Verdict = tuple[Result, str]

_VOLCANO_GROUP = "scheduling.volcano.sh"


@dataclass(frozen=True)
class Finding:
    """The result of one check. The fields are the keys of `doctor --json`."""

    check: str
    result: Result
    detail: str


def run_checks(
    file: str | None, overrides: Mapping[str, Any], context: str | None, namespace: str | None
) -> Iterator[Finding]:
    """Yields a finding for each check. A cluster that does not answer is an error.

    With no experiment file, it checks the site defaults alone.
    """
    document, base = read_document(file or {}, overrides)
    cluster = Kubernetes.connect(context, namespace or namespace_of(document))
    version = cluster.request("GET", "/version").get("gitVersion")
    user = cluster.user() or "a user whom it does not name"
    yield Finding("context", "ok", f"Kubernetes {version} at {cluster.host}, namespace {cluster.namespace}, as {user}")
    try:
        site = cluster.site()
        yield Finding("site", "ok", f"the ConfigMap {SITE_CONFIG_MAP}" if site.values else "no site defaults")
    except PodtrainError as error:
        site = Site()
        yield Finding("site", "failed", str(error))
    has_output = "output" in document.values
    site.apply_defaults(document)
    cluster_config = checked(Cluster, document.values.get("cluster", {}), document, ("cluster",))
    if has_output or (file and not site.output_root):
        store: Location | None = output_of(document, base)
    else:
        endpoint = document.values.get("storage", {}).get("endpoint_url")
        store = Location.parse(site.output_root, endpoint) if site.output_root else None

    yield _finding("kind", _check_kind, cluster, cluster_config.kind)
    yield _finding("permissions", _check_permissions, cluster, cluster_config)
    yield _finding("image", _check_image, cluster_config)
    for name in cluster_config.secrets:
        yield _finding("secret", _check_exists, cluster, resources.SECRET, name)
    if cluster_config.service_account:
        yield _finding(
            "service account", _check_exists, cluster, resources.SERVICE_ACCOUNT, cluster_config.service_account
        )
    if queue := kueue_queue(cluster_config):
        yield _finding("queue", _check_kueue_queue, cluster, queue, cluster_config.kind)
    elif cluster_config.queue:
        yield _finding("queue", _check_volcano, cluster)
    yield _finding("quota", _check_quota, cluster)
    yield _finding("storage", _check_storage, store)


def _finding(check: str, check_function: Callable[..., Verdict], *arguments: Any) -> Finding:
    try:
        return Finding(check, *check_function(*arguments))
    except PodtrainError as error:
        is_hidden = isinstance(error, Rejected) and error.status == 403
        return Finding(check, "unknown" if is_hidden else "failed", str(error))


def _check_kind(cluster: Kubernetes, kind: str) -> Verdict:
    ClusterJob(cluster, JobReference(kind=kind, namespace=cluster.namespace, name="")).check_kind_is_served()
    return "ok", f"the cluster serves {KINDS[kind].resource.kind}"


def _check_permissions(cluster: Kubernetes, cluster_config: Cluster) -> Verdict:
    kind = KINDS[cluster_config.kind]
    wanted = [(verb, kind.resource, "") for verb in ("create", "get", "list", "patch", "delete")]
    if kind.runtime:
        wanted += [(verb, kind.runtime, "") for verb in ("create", "get", "patch", "delete")]
    if cluster_config.network_policy:
        wanted += [(verb, resources.NETWORK_POLICY, "") for verb in ("create", "get")]
    wanted += [("list", resources.POD, ""), ("get", resources.POD, "log"), ("list", resources.EVENT, "")]
    missing = [
        f"{verb} {resource.plural}/{part}".rstrip("/")
        for verb, resource, part in wanted
        if not cluster.allows(verb, resource, part)
    ]
    if missing:
        return "failed", f"you may not {listed(missing, 20)}. Ask for the Role podtrain-submitter."
    return "ok", "you may submit, follow, suspend and delete jobs"


def _check_image(cluster_config: Cluster) -> Verdict:
    spec = cluster_config.pod.get("spec")
    containers = spec.get("containers") if isinstance(spec, dict) else None
    own = (each for each in containers or () if isinstance(each, dict) and each.get("name") == CONTAINER)
    if image := next(own, {}).get("image") or cluster_config.image:
        return "ok", f"{image} is named. Only a pod can show that it can be pulled."
    return "failed", "cluster.image is not set, and no image is published. Name your own."


def _check_exists(cluster: Kubernetes, resource: Resource, name: str) -> Verdict:
    try:
        found = cluster.get(resource, name)
    except Rejected as error:
        if error.status != 403:
            raise
        return "unknown", f"{name}: you may not read {resource.plural}. If it is missing, `status` will say so."
    return ("ok", name) if found else ("failed", f"{name} does not exist in {cluster.namespace}. Create it.")


def _check_kueue_queue(cluster: Kubernetes, name: str, kind: str) -> Verdict:
    resource = kueue_resource(cluster, "LocalQueue")
    if resource is None:
        return _no_queue_system("kueue")
    queues = {found["metadata"]["name"]: found for found in cluster.find(resource)}
    if name not in queues:
        advice = suggestion(name, queues) if queues else "Have it created, or remove cluster.queue."
        return "failed", f"cluster.queue: the LocalQueue {name} does not exist in {cluster.namespace}. {advice}"
    for condition in queues[name].get("status", {}).get("conditions", []):
        if (condition["type"], condition["status"]) == ("Active", "False"):
            return "failed", f"the LocalQueue {name} admits no jobs. Kueue says: {condition.get('message')}"
    if not KINDS[kind].is_kueue_default:  # Kueue's settings are in a namespace of its own
        return "unknown", f"the LocalQueue {name} exists. {KINDS[kind].kueue_advice}"
    return "ok", f"the LocalQueue {name} exists"


def _check_volcano(cluster: Kubernetes) -> Verdict:
    if cluster.preferred_version(_VOLCANO_GROUP):
        return "ok", "the cluster has volcano"
    return _no_queue_system("volcano")


def _no_queue_system(system: str) -> Verdict:
    return "failed", f"the cluster has no {system}, so the job would wait for ever. Remove cluster.queue."


def _check_quota(cluster: Kubernetes) -> Verdict:
    statuses = [quota.get("status", {}) for quota in cluster.find(resources.QUOTA)]
    limits = [
        f"{name} {status.get('used', {}).get(name, 0)} of {most}"
        for status in statuses
        for name, most in status.get("hard", {}).items()
    ]
    return "ok", listed(limits) or "none"


def _check_storage(store: Location | None) -> Verdict:
    if store is None:
        return "unknown", "the site has no output_root. Name an experiment file to check its output."
    if store.is_local:
        return "unknown", f"{store} is no URL, so it must be on a volume that cluster.pod mounts."
    probe = store / f".podtrain-doctor-{secrets.token_hex(4)}"
    probe.write("podtrain doctor")
    try:
        probe.read()
        store.names()
    finally:
        probe.remove()
    return "ok", f"this machine can write, read, list and remove in {store}"
