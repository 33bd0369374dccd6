"""The chart deploys real runs into a restricted namespace, and Prometheus watches them by the chart's own config.

Grafana does not run here. The tests fill in its variables, and send the dashboard's queries to Prometheus.
"""

import contextlib
import json
import math
import re
import time
import urllib.parse
import urllib.request
from dataclasses import dataclass

import pytest
import yaml

from deploy.chart import CHART, rendered
from deploy.dashboard import GPU_PANEL
from launcher import render
from tests.cluster.harness.bench import Bench, Job
from tests.cluster.harness.helm import Release
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.prometheus import Prometheus, prometheus_of_the_chart
from tests.support.cases import text_to_pose

pytestmark = pytest.mark.cluster

DASHBOARD = json.loads((CHART / "files/dashboard.json").read_text())
QUERIES = {panel["title"]: target["expr"] for panel in DASHBOARD["panels"] for target in panel.get("targets", [])}
del QUERIES[GPU_PANEL.title]  # which test_alerts.py gives made-up series
MONITORING = {"operator": False, "scrapeSeconds": 1}
# Enough for several scrapes, since a rate needs two.
STEPS = 300


@dataclass(frozen=True)
class Watched:
    healthy: Job
    diverging: Job
    prometheus: Prometheus
    started: float
    ended: float

    def filled_in(self, query: str) -> str:
        variables = {"namespace": self.healthy.bench.namespace, "run": self.healthy.name, "__rate_interval": "5s"}
        return re.sub(r"\$(\w+)", lambda match: variables[match[1]], query)

    def curves(self, query: str) -> list[tuple[dict, list[float]]]:
        """As a panel asks for them, over the time of the run."""
        request = {"query": self.filled_in(query), "start": self.started, "end": self.ended, "step": 0.5}
        url = f"{self.prometheus.url}/api/v1/query_range?{urllib.parse.urlencode(request)}"
        with urllib.request.urlopen(url, timeout=30) as response:
            found = json.load(response)["data"]["result"]
        return [(series["metric"], [float(value) for _, value in series["values"]]) for series in found]


@pytest.fixture(scope="module")
def bench(settings, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("KUBECONFIG", settings.kubeconfig)
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        with contextlib.closing(Bench(settings, tmp_path_factory.mktemp("bench"), labels)) as bench:
            yield bench


@pytest.fixture(scope="module")
def by_the_chart(bench, tmp_path_factory):
    if bench.settings.prometheus:
        pytest.skip("These tests need a Prometheus of their own, which can reach the pods.")
    folder = tmp_path_factory.mktemp("prometheus")
    with prometheus_of_the_chart(MONITORING, bench.namespace, bench.settings.kubeconfig, folder) as prometheus:
        yield prometheus


def claims_for(bench: Bench, host_volumes: list[dict]) -> list[dict]:
    """The restricted level forbids hostPath in a pod, but not behind a claim.

    These are not `local` volumes, whose files the kubelet would hand over to the pod's fsGroup.
    """
    objects = []
    for volume in host_volumes:
        name, size = f"{bench.namespace}-{volume['name']}", {"storage": "1Gi"}
        both = {"accessModes": ["ReadOnlyMany"], "storageClassName": ""}
        claimed = {"claimRef": {"namespace": bench.namespace, "name": volume["name"]}}
        stored = {"capacity": size, "hostPath": volume["hostPath"], "persistentVolumeReclaimPolicy": "Retain"}
        wanted = {"resources": {"requests": size}, "volumeName": name}
        objects += [
            {"kind": "PersistentVolume", "metadata": {"name": name}, "spec": both | claimed | stored},
            {"kind": "PersistentVolumeClaim", "metadata": {"name": volume["name"]}, "spec": both | wanted},
        ]
    return [{"apiVersion": "v1"} | found for found in objects]


@pytest.fixture(scope="module")
def watched(bench, by_the_chart):
    # Of the tasks whose loss has several terms, this is the one that imports no transformers.
    signs = text_to_pose(bench.folder, None, val=2)
    for split in ("train", "val"):
        (bench.store / f"{split}.jsonl").write((bench.folder / f"{split}.jsonl").read_bytes())
        signs["data"][split] = bench.store / f"{split}.jsonl"
    signs |= {"train": {"max_steps": STEPS, "batch_size": 8}, "optimizer": {"lr": 0.01}}
    signs |= {"validation": {"every_steps": STEPS // 2}, "checkpoint": {"every_steps": STEPS // 2}}
    (bench.store / "line.csv").write(b"x,y\n" + b"1,2\n3,5\n" * 8)
    line = {"task": "probe", "data": {"train": bench.store / "line.csv", "features": ["x"], "targets": "y"}}
    line |= {"train": {"max_steps": 50, "batch_size": 4}, "optimizer": {"type": "sgd", "lr": 1e9}}

    pod = yaml.safe_load(bench.job("volumes", line).file.read_text())["cluster"]["pod"]
    host_volumes = pod["spec"].get("volumes", [])
    volumes = [
        {"name": volume["name"], "persistentVolumeClaim": {"claimName": volume["name"], "readOnly": True}}
        for volume in host_volumes
    ]
    cluster = {"kind": "job", "service_account": "podtrain", "pod": {"spec": {"volumes": volumes}}}
    jobs = [bench.job("signs", signs, nodes=2, **cluster), bench.job("diverging", line, **cluster)]
    claims = json.dumps({"apiVersion": "v1", "kind": "List", "items": claims_for(bench, host_volumes)})
    started = time.time()
    try:
        if host_volumes:
            bench.kubectl("create", "--filename=-", stdin=claims).finish()
        values = {"monitoring": MONITORING, "jobs": {job.name: render(job.file) for job in jobs}}
        Release(bench).install(values).finish()
        assert [job.ending()["type"] for job in jobs] == ["Complete", "Failed"], bench.describe()
        yield Watched(*jobs, by_the_chart, started, time.time())
    finally:
        if host_volumes:
            bench.kubectl("delete", "--wait=false", "--ignore-not-found", "--filename=-", stdin=claims).finish()


def test_a_job_that_the_chart_deploys_trains_under_the_restricted_level(bench, watched):
    job = watched.healthy
    status = job.run.status()
    assert (status.state, status.step) == ("succeeded", STEPS)
    assert "model.safetensors" in (job.output / "model").names()
    assert [pod["spec"]["serviceAccountName"] for pod in job.on_cluster.pods()] == ["podtrain"] * 2
    unrestricted = bench.kubectl("run", "plain", f"--image={bench.settings.image}", "--dry-run=server")
    assert 'violates PodSecurity "restricted' in unrestricted.finish(code=1).stderr


@pytest.mark.parametrize("title", QUERIES)
def test_the_query_returns_data_with_the_labels_of_its_legend(watched, title):
    panel = next(panel for panel in DASHBOARD["panels"] if panel["title"] == title and "targets" in panel)
    (target,) = panel["targets"]
    curves = watched.curves(target["expr"])
    assert curves
    for labels, values in curves:
        assert set(labels) == set(re.findall(r"{{(\w+)}}", target["legendFormat"])) - {"owner"}  # these have none
        assert all(map(math.isfinite, values))


def test_the_pickers_offer_the_namespace_and_its_runs(bench, watched):
    offered = {}
    for variable in DASHBOARD["templating"]["list"]:
        if variable["type"] == "query":
            selector, label = re.fullmatch(r"label_values\((.+), (\w+)\)", variable["query"]).groups()
            offered[variable["name"]] = {labels[label] for labels, _ in watched.curves(selector)}
    assert offered == {"namespace": {bench.namespace}, "run": {"signs", "diverging"}}


def test_the_panels_agree_with_the_run_folder(watched):
    def last(title: str) -> float:
        ((_, values),) = watched.curves(QUERIES[title])
        return values[-1]

    row = [row for row in watched.healthy.run.history() if row["split"] == "train"][-1]
    assert (last("Progress"), last("Step"), last("Time left"), last("Restarts")) == (1, STEPS, 0, 0)
    assert [last("Loss"), last("Learning rate")] == pytest.approx([row["loss"], row["lr"]])
    assert {labels["rank"] for labels, _ in watched.curves(QUERIES["Step time"])} == {"0", "1"}
    terms = {f"{labels['term']}_loss": values[-1] for labels, values in watched.curves(QUERIES["Loss terms"])}
    assert terms == pytest.approx({name: value for name, value in row.items() if name.endswith("_loss")})


def test_the_alerts_read_only_metrics_that_pods_serve(bench, watched):
    rules = rendered({"monitoring": {"operator": True}})["PrometheusRule/podtrain"]["spec"]
    read = set(re.findall(r"\bpodtrain_\w+", json.dumps(rules)))
    assert read and all(watched.curves(f'{metric}{{run="$run"}}') for metric in read)


def test_only_the_diverging_run_raises_an_alert(watched):
    assert "not finite" in watched.diverging.run.status().reason
    firing = 'ALERTS{alertstate="firing"}'
    eventually(lambda: len(watched.prometheus.query(firing)) > 1, "two alerts", 20)
    alerts = {(alert["metric"]["alertname"], alert["metric"]["run"]) for alert in watched.prometheus.query(firing)}
    assert alerts == {("PodtrainLossNotFinite", "diverging"), ("PodtrainRunFailed", "diverging")}
