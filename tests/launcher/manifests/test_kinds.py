"""What each kind of job says of its own manifests."""

import pytest
import yaml

from launcher import render
from launcher.manifests.kinds import KINDS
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
