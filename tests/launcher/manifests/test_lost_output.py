"""A rendered job does not train into a folder that ends with its pod."""

import json
import os
from unittest import mock

import pytest
import yaml

from launcher import render
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.pod import training_container
from train_entry import InputError
from train_entry.commands import pod

EXPERIMENT = {"name": "line", "task": "probe", "data": {"train": "s3://b/line.csv", "features": "x", "targets": "y"}}


def environment_of(kind, output, volume):
    mounted = {"name": "pytorch", "volumeMounts": [{"name": "team", "mountPath": "/team"}]}
    cluster = {"kind": kind, "pod": {"spec": {"volumes": [{"name": "team", **volume}], "containers": [mounted]}}}
    manifests = list(yaml.safe_load_all(render(EXPERIMENT | {"output": output, "cluster": cluster})))
    variables = training_container(KINDS[kind].find_pod_template(manifests))["env"]
    return {each["name"]: each["value"] for each in variables if "value" in each}


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("output", ["/cache/run", "/team/run"])
def test_a_pod_refuses_an_output_that_would_end_with_it(kind, output):
    environment = environment_of(kind, output, {"emptyDir": {}})
    with mock.patch.dict(os.environ, environment), pytest.raises(InputError, match=f"pods cannot keep {output}"):
        pod._supervise()


@pytest.mark.parametrize("output", ["s3://b/run", "/team/run", "/mounted/by/a/webhook"])
def test_any_other_output_is_left_to_the_pod(output):
    environment = environment_of("job", output, {"persistentVolumeClaim": {"claimName": "team"}})
    assert "cannot keep" not in json.dumps(environment)
