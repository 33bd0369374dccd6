"""Owners' folders, and the keys that place a job and limit its life."""

import json
import re

import pytest
import yaml
from hypothesis import example, given
from hypothesis import strategies as st

from launcher import render
from launcher.manifests.kinds.registry import KINDS
from launcher.manifests.site import user_folder
from train_entry.errors import InputError

VALUES = {"name": "line", "task": "probe", "data": {"train": "s3://b/a.csv", "features": "x", "targets": "y"}}


def rendered(site=None, **cluster):
    """Returns the job, its pod template and its container."""
    values = VALUES | {"output": "s3://b/run", "cluster": {"image": "a", "kind": "job"} | cluster}
    objects, kind = list(yaml.safe_load_all(render(values, site=site))), KINDS[values["cluster"]["kind"]]
    pod = kind.find_pod_template(objects)
    return kind.job_in(objects), pod, pod["spec"]["containers"][0]


names = st.text("aA._/3:%\\é \0", max_size=4) | st.text(max_size=300)


@given(names, names)
@example("Ada", "_41da")
@example("..", ".")
@example("a" * 200, "a" * 201)
def test_no_name_leaves_its_folder_or_meets_anothers(first, second):
    assert re.fullmatch(r"(?!\.)[-a-z0-9@._]{1,120}(?<!\.)", user_folder(first))
    assert (user_folder(first) == user_folder(second)) == (first == second)


def test_an_address_stays_readable():
    assert user_folder("ada.l@example.org") == "ada.l@example.org"


@pytest.mark.parametrize("kind", KINDS)
def test_labels_and_annotations_reach_both_job_and_pods(kind):
    job, pod, _ = rendered(kind=kind, labels={"team": "nlp", "year": 2026}, annotations={"a.org/why": "{{ $x }}: y"})
    for metadata in (job["metadata"], pod["metadata"]):
        assert metadata["labels"].items() >= {"team": "nlp", "year": "2026"}.items()
        assert metadata["annotations"]["a.org/why"] == "{{ $x }}: y" and "podtrain/owner" not in metadata["annotations"]


def test_priority_goes_to_whoever_schedules():
    assert rendered(priority="high")[1]["spec"]["priorityClassName"] == "high"
    job, pod, _ = rendered(priority="high", queue="team")
    assert (
        job["metadata"]["labels"]["kueue.x-k8s.io/priority-class"] == "high" and "priorityClassName" not in pod["spec"]
    )
    job, pod, _ = rendered(priority="high", queue="team", queue_system="volcano", kind="pytorchjob")
    assert job["spec"]["runPolicy"]["schedulingPolicy"]["priorityClass"] == pod["spec"]["priorityClassName"] == "high"


def test_the_time_to_live_is_set_where_the_kind_has_one(messages):
    assert rendered(ttl_seconds=0)[0]["spec"]["ttlSecondsAfterFinished"] == 0
    assert rendered(ttl_seconds=9, kind="pytorchjob")[0]["spec"]["runPolicy"]["ttlSecondsAfterFinished"] == 9
    assert "ttlSeconds" not in json.dumps(rendered(ttl_seconds=9, kind="trainjob")) and "no such field" in messages.text


def test_gpus_alone_get_a_warning_or_the_sites_share_for_each(tmp_path, messages):
    _, pod, container = rendered(gpus=8, gpu_resource="amd.com/gpu")
    assert (
        container["resources"]["limits"] == {"amd.com/gpu": "8"}
        and pod["spec"]["tolerations"][0]["key"] == "amd.com/gpu"
    )
    assert "without cluster.cpu, cluster.memory, cluster.disk" in messages.text

    messages.clear()
    (site := tmp_path / "site.yaml").write_text(
        "format: 1\nper_gpu: {cpu: 1.5, memory: 2.5Gi, disk: 10Gi}\ncluster: {cpu: 1}"
    )
    expected = {"cpu": "6", "memory": "10.0Gi", "ephemeral-storage": "1Ti", "nvidia.com/gpu": "4"}
    assert rendered(str(site), gpus=4, disk="1Ti")[2]["resources"]["requests"] == expected
    assert rendered(str(site))[2]["resources"]["requests"] == {"cpu": "1"} and "without" not in messages.text


def test_a_root_for_each_user_cannot_be_rendered_without_an_output(tmp_path):
    (site := tmp_path / "site.yaml").write_text("format: 1\noutput_root: s3://b/{user}")
    with pytest.raises(InputError, match="no cluster says who you are"):
        render(VALUES, site=str(site))
    assert rendered(str(site))[0]["metadata"]["annotations"]["podtrain/output"] == "s3://b/run"


def test_the_pod_is_told_its_limits():
    spec = {"activeDeadlineSeconds": 60, "volumes": [{"name": "cache", "emptyDir": {"sizeLimit": "1Ki"}}]}
    limits = rendered(disk="1M", pod={"spec": spec})[2]["env"][-1]
    assert json.loads(limits["value"]) == {"seconds": 60, "disk": [[["/cache"], 1024], [["/tmp", "/cache"], 10**6]]}


@pytest.mark.parametrize(
    ("own", "handler"),
    [({}, {"httpGet"}), ({"command": ["mine"]}, set()), ({"livenessProbe": {"exec": {"command": ["a"]}}}, {"exec"})],
)
def test_the_liveness_probe_gives_way_to_a_command_or_probe_of_ones_own(own, handler):
    container = rendered(pod={"spec": {"containers": [{"name": "pytorch", **own}]}})[2]
    assert container.get("livenessProbe", {}).keys() & {"httpGet", "exec"} == handler


@pytest.mark.parametrize(
    ("cluster", "reason"),
    [
        ({"labels": {"podtrain/job": "other"}}, "set by podtrain"),
        ({"annotations": {"podtrain/owner": "ada"}}, "set by podtrain"),
        ({"labels": {"a b": "c"}}, "not a Kubernetes key"),
        ({"labels": {"team": "n l p"}}, "Put other text in an annotation"),
        ({"gpu_resource": "gpu"}, "amd.com/gpu"),
        ({"disk": 100}, "Kubernetes unit"),
        ({"pip": ["--index-url=https://example.test"]}, "PIP_INDEX_URL"),
        ({"pip": ["a @ https://me:hidden@example.test/a.whl"]}, "cluster.pip"),
        ({"annotations": {"a": "https://me:hidden@example.test"}}, "cluster.annotations"),
    ],
)
def test_a_bad_value_is_refused(cluster, reason):
    with pytest.raises(InputError, match=reason) as refusal:
        rendered(**cluster)
    assert "hidden" not in str(refusal.value)
