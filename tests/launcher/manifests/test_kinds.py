"""What each kind of job says of its own manifests."""

import pytest
import yaml

from launcher import render
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.pod import experiment_in
from tests.support.shared import CHECKOUT

each_kind = pytest.mark.parametrize("kind", KINDS)


@each_kind
def test_the_experiment_is_read_back_from_the_pod_template(kind):
    data = {"train": "s3://bucket/line.csv", "features": ["$(HOME) and $$"], "targets": "y"}
    values = {"name": "line", "task": "probe", "output": "s3://bucket/run", "data": data}
    objects = list(yaml.safe_load_all(render(values, {"cluster.kind": kind, "cluster.nodes": 3})))
    template = KINDS[kind].find_pod_template(objects)
    template["spec"]["containers"].insert(0, {"name": "injected"})
    experiment = experiment_in(template)
    assert (experiment["data"]["features"], experiment["cluster"]["nodes"]) == (["$(HOME) and $$"], 3)


@each_kind
def test_the_experiment_is_found_in_a_job_of_the_first_release(kind):
    objects = list(yaml.safe_load_all((CHECKOUT / f"tests/stored/format-1/jobs/{kind}.yaml").read_text()))
    assert experiment_in(KINDS[kind].find_pod_template(objects))["name"] == f"old-{kind}"


@each_kind
def test_a_deleted_job_has_no_pod_template(kind):
    assert KINDS[kind].find_pod_template([]) is None


def rendered(kind, **cluster):
    data = {"train": "s3://bucket/line.csv", "features": ["x"], "targets": "y"}
    values = {"name": "line", "task": "probe", "output": "s3://bucket/run", "data": data}
    return list(yaml.safe_load_all(render(values | {"cluster": {"kind": kind, "nodes": 3, **cluster}})))


@each_kind
@pytest.mark.parametrize("min_nodes", [2, 3, None])
def test_only_an_elastic_job_ends_with_its_first_success_and_has_no_master(kind, min_nodes):
    objects = rendered(kind, min_nodes=min_nodes)
    text = yaml.safe_dump(objects)
    assert ("successPolicy" in text or "elasticPolicy" in text) == (min_nodes == 2)
    assert ("Master:" in text) == (kind == "pytorchjob" and min_nodes != 2)
    assert KINDS[kind].node_count(KINDS[kind].job_in(objects)) == 3
    assert experiment_in(KINDS[kind].find_pod_template(objects))["cluster"].get("min_nodes") == min_nodes


@pytest.mark.parametrize(("min_nodes", "node"), [(2, 1), (3, 2)])
def test_a_workers_node_depends_on_whether_there_is_a_master(min_nodes, node):
    (job,) = rendered("pytorchjob", min_nodes=min_nodes)
    pod = job["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    pod["metadata"]["labels"] |= {
        "training.kubeflow.org/replica-type": "worker",
        "training.kubeflow.org/replica-index": "1",
    }
    assert KINDS["pytorchjob"].node_rank(pod) == node
