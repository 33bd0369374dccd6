"""Builds the files of manifests/: the chart's objects for kustomize, and a rendered job."""

from typing import Any

import yaml

from deploy.chart import CHECKOUT, rendered
from launcher import render
from launcher.manifests.resources import Manifest

FOLDER = CHECKOUT / "manifests"

_HEADER = "# Written by `make manifests`. Change it with a kustomize overlay.\n"
_HELM_RELEASE_LABELS = ("app.kubernetes.io/instance", "app.kubernetes.io/managed-by")


def manifest_files() -> dict[str, str]:
    """Returns each file's text, by its path in the folder."""
    plain, with_operator = _objects(operator=False), _objects(operator=True)
    base = {name: found for name, found in plain.items() if name in with_operator}
    files = {"kustomization.yaml": _kustomization(["prometheus"])}
    for folder, objects in (("base", base), ("prometheus", plain), ("prometheus-operator", with_operator)):
        own = {name: found for name, found in objects.items() if objects is base or name not in base}
        files |= {f"{folder}/{name}": _to_yaml(found) for name, found in own.items()}
        files[f"{folder}/kustomization.yaml"] = _kustomization(sorted(own) if objects is base else ["../base", *own])
    files["example-job.yaml"] = render(CHECKOUT / "deploy/example.yaml")
    return {path: _HEADER + text for path, text in files.items()}


def _objects(operator: bool) -> dict[str, Manifest]:
    # kustomize can set an object's namespace, but not one inside a query.
    values = {
        "submitters": [{"kind": "Group", "name": "podtrain-submitters"}],
        "monitoring": {"operator": operator, "allNamespaces": True},
    }
    objects = rendered(values)
    for found in objects.values():
        del found["metadata"]["namespace"]
        for label in _HELM_RELEASE_LABELS:
            del found["metadata"]["labels"][label]
    return {f"{name.lower().replace('/', '-')}.yaml": objects[name] for name in sorted(objects)}


def _kustomization(resources: list[str]) -> str:
    return _to_yaml({"apiVersion": "kustomize.config.k8s.io/v1beta1", "kind": "Kustomization", "resources": resources})


class _Dumper(yaml.SafeDumper):
    def represent_scalar(self, tag: str, value: Any, style: str | None = None) -> yaml.ScalarNode:
        """Writes text of several lines as a block, so that files inside a ConfigMap stay readable."""
        return super().represent_scalar(tag, value, "|" if "\n" in value else style)


def _to_yaml(manifest: Manifest) -> str:
    return yaml.dump(manifest, Dumper=_Dumper, sort_keys=False, width=120)
