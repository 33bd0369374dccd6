"""A user who holds only the chart's Role, in a namespace whose site defaults let pods run on the test cluster."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import yaml

from launcher.cluster.client import Kubernetes
from launcher.manifests.resources import JOB, SERVICE_ACCOUNT
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.helm import Release
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.storage.relay import Relay, relay_to


def chart_values(bench: Bench, **cluster: object) -> dict:
    """Returns values with these site defaults, which bind the Role to the service accounts `ada` and `bo`."""
    defaults = yaml.safe_load(bench.job("site", {}, **cluster).file.read_text())["cluster"]
    del defaults["namespace"]
    submitters = [{"kind": "ServiceAccount", "name": name} for name in ("ada", "bo")]
    return {"site": {"output_root": bench.store.url, "cluster": defaults}, "submitters": submitters}


def install_chart(bench: Bench, **cluster: object) -> Path:
    """Installs the chart with these site defaults, and returns the kubeconfig of `ada`."""
    Release(bench).install(chart_values(bench, **cluster)).finish()
    return kubeconfig_of(bench, "ada")


def kubeconfig_of(bench: Bench, name: str) -> Path:
    """Makes a submitter's service account. Returns its kubeconfig, whose context has the namespace."""
    admin = bench.cluster
    admin.request("POST", admin.path(SERVICE_ACCOUNT), {"metadata": {"name": name}})
    token = admin.request("POST", f"{admin.path(SERVICE_ACCOUNT, name)}/token", {"spec": {}})["status"]["token"]
    config = _current_kubeconfig(bench)
    config["users"] = [{"name": name, "user": {"token": token}}]
    config["contexts"][0]["context"] |= {"user": name, "namespace": bench.namespace}
    (file := bench.folder / f"{name}.kubeconfig").write_text(json.dumps(config))
    with acting_as(file):
        eventually(lambda: Kubernetes.connect().allows("create", JOB), "the binding to take effect")
    return file


@contextlib.contextmanager
def acting_as(kubeconfig: Path) -> Iterator[None]:
    """Gives the kubeconfig to every client and command that starts meanwhile. A bench's `cluster` stays as it is."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", str(kubeconfig))
        yield


@contextlib.contextmanager
def through_relay(bench: Bench) -> Iterator[Relay]:
    """Has every client and command that starts meanwhile reach the API server through a relay, which can be cut."""
    config = _current_kubeconfig(bench)
    cluster = config["clusters"][0]["cluster"]
    server = urlsplit(cluster["server"])
    with relay_to(server.hostname, server.port or 443) as relay:
        cluster |= {"server": relay.url.replace("http", "https"), "tls-server-name": server.hostname}
        (file := bench.folder / "relayed.kubeconfig").write_text(json.dumps(config))
        with acting_as(file):
            yield relay


def _current_kubeconfig(bench: Bench) -> dict:
    view = ("config", "view", "--minify", "--flatten", "--output=json")
    return json.loads(bench.kubectl(f"--kubeconfig={os.environ['KUBECONFIG']}", *view).finish().stdout)
