"""Renders an experiment's manifests, and warns of what would not work in its pods."""

import hashlib
import re
from collections.abc import Mapping
from typing import Any
from urllib.parse import urlsplit

from launcher.manifests import names
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.mounts import Mounts
from launcher.manifests.pod import DEFAULT_IMAGE, pod_template, run_annotations, training_container, variable
from launcher.manifests.resources import NETWORK_POLICY, Manifest
from launcher.manifests.site import Site
from launcher.queues.base import Queue
from launcher.queues.registry import queue_for
from train_entry.config.document import Document, dotted, dump_yaml
from train_entry.config.experiment import Experiment
from train_entry.config.reading import ExperimentSource, read_document
from train_entry.console import log
from train_entry.errors import InputError, listed
from train_entry.loading import build_experiment
from train_entry.pod_contract import OUTPUT_PROBLEM_VARIABLE
from train_entry.storage import Location


def render(
    source: ExperimentSource | Experiment, overrides: Mapping[str, Any] | None = None, *, site: str | None = None
) -> str:
    """Returns the manifests as YAML, for `kubectl apply -f -`.

    `site` is a file of site defaults. The other arguments are those of `load_experiment`.
    """
    document, base = document_from(source, overrides)
    if site is not None:
        Site.of_file(site).apply_defaults(document)
    experiment = build_experiment(document, base, imports=False)
    mounts = Mounts(experiment)
    if problem := mounts.output_problem():
        log.warning("%s", problem)
    for named in mounts.local_only_inputs():
        log.warning(
            "%s: pods will not see %s. Use a URL or a mounted volume, or let `podtrain submit` upload it.",
            dotted(named.key),
            named.path,
        )
    if code := mounts.local_only_code():
        log.warning("cluster.code: pods will not see %s. Use a mounted volume, or let `podtrain submit` pack it.", code)
    if caveat := queue_for(experiment.cluster_config).caveat(experiment.cluster_config):
        log.warning("%s", caveat)
    warn_of_likely_mistakes(experiment)
    return to_yaml(build_manifests(experiment, experiment.cluster_config.namespace))


def document_from(
    source: ExperimentSource | Experiment, overrides: Mapping[str, Any] | None
) -> tuple[Document, Location | None]:
    """Returns an experiment as a document that can take site defaults, and the base of its relative paths."""
    if not isinstance(source, Experiment):
        return read_document(source, overrides)
    # What was only filled in must not hide the site's defaults.
    values = source.to_dict()
    if source.cluster:
        values["cluster"] = source.cluster.model_dump(mode="json", exclude_unset=True)
    if source.output.url == Location.parse(f"runs/{source.name}").url:
        del values["output"]
    return read_document(values, overrides)


def build_manifests(
    experiment: Experiment, namespace: str | None, owner: str | None = None, queue: Queue | None = None
) -> list[Manifest]:
    """Returns the job's runtime if it has one, the job, and the other objects that it owns, in order of creation.

    `submit` gives the `queue`, which the experiment need not name. Its objects are sent once, so that may hold the job.
    """
    if _has_local_only_cache(experiment):
        experiment = experiment.model_copy(update={"data": experiment.data.model_copy(update={"cache": None})})
    cluster = experiment.cluster_config
    name, kind = names.job_name(experiment.name), cluster.kind
    annotations = {
        names.OUTPUT_ANNOTATION: experiment.output.url,
        names.ENDPOINT_ANNOTATION: experiment.storage.endpoint_url,
        names.MIN_NODES_ANNOTATION: str(cluster.min_nodes) if cluster.is_elastic else None,
        names.DIGEST_ANNOTATION: hashlib.sha256(experiment.to_yaml().encode()).hexdigest()[:16],
    }
    metadata = {
        "name": name,
        **({"namespace": namespace} if namespace else {}),
        "labels": names.job_labels(name, kind) | cluster.labels,
        "annotations": {key: value for key, value in annotations.items() if value} | run_annotations(experiment, owner),
    }
    manifests = KINDS[kind].build(experiment, metadata)
    mounts, template = Mounts(experiment), KINDS[kind].find_pod_template(manifests)
    if template and mounts.would_lose_output():  # `render` only warns, and the job would succeed and leave nothing
        training_container(template).setdefault("env", []).append(
            variable(OUTPUT_PROBLEM_VARIABLE, mounts.output_problem())
        )
    manifests += (queue or queue_for(cluster)).render(cluster, manifests)
    if queue:
        queue.hold(cluster, manifests)
    if cluster.network_policy:
        own_pods = {"podSelector": {"matchLabels": names.job_labels(name, kind)}}
        spec = own_pods | {"policyTypes": ["Ingress"], "ingress": [{"from": [own_pods]}]}
        manifests.append(NETWORK_POLICY.manifest(dict(metadata), spec))
    return manifests


def to_yaml(manifests: list[Manifest]) -> str:
    return "---\n".join(map(dump_yaml, manifests))


def warn_of_likely_mistakes(experiment: Experiment) -> None:
    """Warns of what pods are unlikely to reach, of missing resources, and of keys that have no effect."""
    cluster, container = experiment.cluster_config, training_container(pod_template(experiment))
    if container["image"] == DEFAULT_IMAGE and not cluster.image:
        log.warning("cluster.image is not set, so the pods use %s. No registry has it: name your own.", DEFAULT_IMAGE)
    asked = {name for amounts in container.get("resources", {}).values() for name in amounts if isinstance(name, str)}
    keys = {"cpu": "cluster.cpu", "memory": "cluster.memory", "ephemeral-storage": "cluster.disk"}
    if cluster.asks_for_gpus and (missing := [key for name, key in keys.items() if name not in asked]):
        log.warning(
            "The pods ask for GPUs without %s, so they may starve, or be the first that a full node evicts. "
            "Set that, or have the site set per_gpu.",
            listed(missing),
        )
    if cluster.ttl_seconds is not None and cluster.kind == "trainjob":
        log.warning("cluster.ttl_seconds: a TrainJob has no such field, so it stays until you delete it.")
    for requirement in cluster.pip:
        if scheme := re.search(r"@\s*(?:git\+(ssh):|(hg|svn|bzr)\+)", requirement):
            log.warning(
                "cluster.pip: the image has no %s, unless its base does. Use git+https.", scheme[1] or scheme[2]
            )
    if not cluster.code and (module := _local_only_scorer_module(experiment)):
        log.warning("validation.scorers: pods will not see %s. Set cluster.code to its folder.", module)
    if _has_local_only_cache(experiment):
        log.warning("data.cache: pods will not see %s, so they run without it. Use a URL.", experiment.data.cache)
    endpoint = experiment.cluster_config.env.get("AWS_ENDPOINT_URL") or experiment.storage.endpoint_url
    if endpoint and _host(endpoint) in ("localhost", "127.0.0.1", "::1"):
        log.warning(
            "In a pod, %s is the pod itself. Give pods the store's address in cluster.env.AWS_ENDPOINT_URL.", endpoint
        )


def _local_only_scorer_module(experiment: Experiment) -> Location | None:
    """Returns the file or package of a scorer that lies in `validation.scorers_folder`, if pods lack that folder."""
    folder, scorers = experiment.validation.scorers_folder, experiment.validation.scorers or {}
    if not (folder and folder.is_local) or Mounts(experiment).contains(folder):
        return None
    modules = (re.split("[.:]", path)[0] for path in scorers.values())
    return next(filter(Location.exists, (folder / each for name in modules for each in (f"{name}.py", name))), None)


def _has_local_only_cache(experiment: Experiment) -> bool:
    cache = experiment.data.cache
    return cache is not None and cache.is_local and not Mounts(experiment).contains(cache)


def _host(endpoint: str) -> str | None:
    try:
        return urlsplit(endpoint).hostname
    except ValueError as error:
        raise InputError(f"The store's endpoint {endpoint} is not a URL: {error}.") from None
