"""The guards of `submit`, against the real API server and store. No pod here trains."""

import pytest
import yaml

from launcher import submit
from launcher.manifests.resources import JOB, NETWORK_POLICY
from train_entry.errors import InputError
from train_entry.loading import load_experiment
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim

pytestmark = pytest.mark.cluster

UNSCHEDULABLE = {"spec": {"nodeSelector": {"podtrain/no-such-node": "true"}}}


def assert_nothing_was_made(job):
    assert job.on_cluster.get() is None
    assert job.output.names() == []


def test_a_dry_run_prints_the_request_and_changes_nothing(bench, banking):
    job = bench.job("dry", banking, kind="job")
    done = job.submit("--dry-run").finish()
    assert [manifest["kind"] for manifest in yaml.safe_load_all(done.stdout)] == ["Job"]
    assert f"{job.output}/inputs/" in done.stdout and str(banking["data"]["train"]) not in done.stdout
    assert_nothing_was_made(job)


@pytest.mark.parametrize(
    ("cluster", "options", "message"),
    [
        ({"pod": {"spec": {"nodeSelectr": {"pool": "a"}}}}, {}, "unknown field.*nodeSelectr"),
        ({}, {"namespace": "podtrain-test-absent"}, '"podtrain-test-absent" not found'),
        ({}, {"from_step": 5}, "no checkpoint of step 5"),
    ],
)
def test_a_refusal_comes_before_any_write(bench, banking, cluster, options, message):
    job = bench.job("refused", banking, **cluster)
    with pytest.raises(InputError, match=message):
        submit(job.file, **options)
    assert_nothing_was_made(job)


def test_somebody_elses_network_policy_is_left_alone(bench, banking):
    theirs = bench.cluster.create(NETWORK_POLICY.manifest({"name": "web"}, {"podSelector": {}}))
    job = bench.job("web", banking, kind="job", network_policy=True)
    with pytest.raises(InputError, match="NetworkPolicy named web that podtrain did not make"):
        submit(job.file)
    assert bench.cluster.get(NETWORK_POLICY, "web") == theirs
    assert_nothing_was_made(job)


def test_an_active_job_is_never_disturbed(bench, banking):
    job = bench.job("active", banking, kind="job", pod=UNSCHEDULABLE)
    first = submit(job.file)
    before = job.run.status()
    assert (before.state, before.job) == ("pending", first.job)
    assert job.run.experiment_values()["data"]["train"].startswith(f"{job.output}/inputs/")

    assert submit(job.file).uid == first.uid
    for overrides, options in [
        ({"seed": 1}, {}),
        ({}, {"overwrite": True}),
        ({"name": "another"}, {}),
        ({"cluster.kind": "pytorchjob"}, {}),
    ]:
        with pytest.raises(InputError, match="still active"):
            submit(job.file, overrides, **options)
    assert job.on_cluster.get_if_active()["metadata"]["uid"] == first.uid
    assert job.run.status() == before


def test_submitting_again_completes_a_job_that_was_left_without_its_network_policy(bench, banking):
    job = bench.job("halfway", banking, kind="job", network_policy=True, pod=UNSCHEDULABLE)
    first = submit(job.file)
    bench.kubectl("delete", "networkpolicy", job.name).finish()
    assert submit(job.file).uid == first.uid
    assert [owner["uid"] for owner in bench.cluster.get(NETWORK_POLICY, job.name)["metadata"]["ownerReferences"]] == [
        first.uid
    ]


def test_an_output_that_a_local_run_holds_is_refused(bench, banking):
    job = bench.job("held", banking)
    claim = Claim(load_experiment(job.file), Owner.this_process())
    try:
        with pytest.raises(InputError, match="being written by process"):
            submit(job.file)
    finally:
        claim.abandon()
    assert job.on_cluster.get() is None and "inputs" not in job.output.names()


@pytest.mark.parametrize("kind", ["job", "pytorchjob"])
def test_a_job_that_has_ended_is_replaced(bench, banking, kind):
    job = bench.job(f"again-{kind}", banking, kind=kind, script="exit(1)", network_policy=kind == "job")
    first = submit(job.file)
    assert first.wait().exit_code == 1
    second = submit(job.file, {"cluster.pod.spec.containers.0.command": ["python", "-c", "pass"]})
    assert second.uid != first.uid
    assert second.wait().exit_code == 0
    if kind == "job":
        [owner] = bench.cluster.get(NETWORK_POLICY, job.name)["metadata"]["ownerReferences"]
        assert (owner["kind"], owner["uid"]) == (JOB.kind, second.uid)


def test_paths_on_a_volume_are_left_to_the_pods(bench, banking):
    job = bench.job("mounted", banking)
    on_volume = {
        "cluster.pod.spec.volumes": [{"name": "team", "persistentVolumeClaim": {"claimName": "team"}}],
        "cluster.pod.spec.containers.0.volumeMounts": [{"name": "team", "mountPath": "/team"}],
        "data.train": "/team/train.csv",
        "data.val": "/team/val.csv",
    }
    assert "/team/train.csv" in str(submit(job.file, on_volume, dry_run=True).manifests)
    with pytest.raises(InputError, match=r"model\.pretrained: cannot upload"):
        submit(job.file, on_volume | {"output": "/team/run"})
    all_on_volume = on_volume | {"output": "/team/run", "model.pretrained": "/team/bert"}
    assert submit(job.file, all_on_volume, dry_run=True).output.url == "/team/run"
    with pytest.raises(InputError, match="overwrite=True"):
        submit(job.file, all_on_volume, overwrite=True)
    assert_nothing_was_made(job)
