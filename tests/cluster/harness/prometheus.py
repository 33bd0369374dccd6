"""A real Prometheus, which finds podtrain's pods through the Kubernetes API."""

import contextlib
import json
import urllib.parse
import urllib.request
from collections.abc import Iterator
from pathlib import Path

import yaml

from deploy.chart import rendered
from tests.cluster.harness.commands import Command
from tests.cluster.harness.polling import eventually
from tests.support.processes import free_port
from train_entry.config.document import dump_yaml

_POD = "__meta_kubernetes_pod"


class Prometheus:
    def __init__(self, url: str) -> None:
        self.url = url

    def query(self, expression: str) -> list[dict]:
        query = urllib.parse.urlencode({"query": expression})
        with urllib.request.urlopen(f"{self.url}/api/v1/query?{query}", timeout=10) as response:
            return json.load(response)["data"]["result"]

    def history(self, selector: str) -> list[float]:
        """Every scraped value of the matching series, oldest first."""
        samples = [sample for series in self.query(f"{selector}[30m]") for sample in series["values"]]
        return [float(value) for _, value in sorted(samples)]

    def is_ready(self) -> bool:
        with contextlib.suppress(OSError):
            return bool(self.query("vector(1)"))
        return False


def running_prometheus(kubeconfig: str, folder: Path) -> contextlib.AbstractContextManager[Prometheus]:
    scrape = {
        "job_name": "podtrain",
        "scrape_interval": "1s",
        "kubernetes_sd_configs": [{"role": "pod", "kubeconfig_file": kubeconfig}],
        "relabel_configs": [
            {"action": "keep", "source_labels": [f"{_POD}_label_app_kubernetes_io_name"], "regex": "podtrain"},
            {"action": "keep", "source_labels": [f"{_POD}_container_port_name"], "regex": "metrics"},
            {"source_labels": ["__meta_kubernetes_namespace"], "target_label": "namespace"},
            {"source_labels": [f"{_POD}_name"], "target_label": "pod"},
        ],
    }
    return prometheus_with({"scrape_configs": [scrape]}, folder)


def prometheus_of_the_chart(
    monitoring: dict, namespace: str, kubeconfig: str, folder: Path
) -> contextlib.AbstractContextManager[Prometheus]:
    """Has the chart's plain config and its alerts, to which only the way into the cluster is added."""
    files = rendered({"monitoring": monitoring}, namespace)["ConfigMap/podtrain-prometheus"]["data"]
    config = yaml.safe_load(files["scrape.yaml"])
    config["scrape_configs"][0]["kubernetes_sd_configs"][0]["kubeconfig_file"] = kubeconfig
    (folder / "alerts.yaml").write_text(files["alerts.yaml"])
    return prometheus_with(config | {"global": {"evaluation_interval": "1s"}, "rule_files": ["alerts.yaml"]}, folder)


@contextlib.contextmanager
def prometheus_with(config: dict, folder: Path) -> Iterator[Prometheus]:
    (folder / "prometheus.yml").write_text(dump_yaml(config))
    address = f"127.0.0.1:{free_port()}"
    server = Command("prometheus", f"--web.listen-address={address}", folder=folder)
    try:
        prometheus = Prometheus(f"http://{address}")
        eventually(lambda: prometheus.is_ready() or server.process.poll() is not None, "Prometheus")
        assert server.process.poll() is None, server.stderr
        yield prometheus
    finally:
        server.stop()
