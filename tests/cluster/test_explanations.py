"""`status` says why a job waits, and `resume` mends it. No pod here trains."""

import contextlib

import pytest

from launcher import submit
from launcher.cluster import control
from launcher.following import status_of, wait_for
from launcher.locating import Locator
from launcher.manifests.resources import QUOTA, TRAINING_RUNTIME
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.polling import eventually

pytestmark = pytest.mark.cluster

OBSTACLES = {
    "too-big": ({"cpu": 5000}, "no node can take it (0/", "Insufficient cpu"),
    "no-image": ({"image": "localhost:1/absent:1"}, "the image localhost:1/absent:1 cannot be pulled", "cluster.image"),
    "no-secret": ({"secrets": ["absent"]}, "the Secret absent does not exist", "cluster.secrets"),
    "kueue": ({"queue": "team"}, "waits in the Kueue queue team", "not admitted"),
    "volcano": ({"queue": "team", "queue_system": "volcano"}, "waits in the Volcano queue team", "pods fit"),
}


def job_of(bench, name, script="pass", **cluster):
    (bench.folder / "line.csv").write_text("x,y\n1,2\n2,4\n3,6\n")
    values = {"task": "probe", "data": {"train": "line.csv", "features": "x", "targets": "y"}}
    return bench.job(name, values, script=script, **{"kind": "job"} | cluster)


def locator(bench, overrides=None):
    return Locator(overrides or {}, namespace=bench.namespace, needs_cluster=True)


def explained(bench, run, words):
    def status():
        found = status_of(locator(bench), str(run))[0]
        return found if words in (found.reason or "") else None

    return eventually(status, f"a status that says {words!r}", 60, 1)


@pytest.fixture(scope="module")
def stuck(bench):
    jobs = {name: job_of(bench, name, **cluster) for name, (cluster, *_) in OBSTACLES.items()}
    for job in jobs.values():
        submit(job.file)
    return jobs


@pytest.mark.parametrize("name", OBSTACLES)
def test_status_explains(bench, stuck, name):
    _, cause, more = OBSTACLES[name]
    status = explained(bench, name, cause)
    assert status.state == "pending" and more in status.reason
    assert explained(bench, stuck[name].output, cause).job == status.job


def test_status_explains_a_full_quota(bench, tmp_path):
    with contextlib.closing(Bench(bench.settings, tmp_path)) as own:
        quota = {"metadata": {"name": "small"}, "spec": {"hard": {"pods": "0"}}}
        own.cluster.request("POST", own.cluster.path(QUOTA), quota)
        eventually(lambda: own.cluster.get(QUOTA, "small")["status"].get("used"), "the quota to be counted")
        submit(job_of(own, "over").file)
        assert "exceeded quota: small" in explained(own, "over", "quota has no room").reason


def test_a_queued_job_leaves_its_queue_and_resumes_from_the_stored_experiment(bench):
    job = job_of(bench, "requeued", queue="team")
    submit(job.file)
    control.suspend(locator(bench), job.name)
    assert explained(bench, job.output, "was deleted").state == "stopped"
    control.resume(locator(bench, {"cluster.queue": None}), job.output.url, nodes=2)
    assert wait_for(locator(bench), job.name, 120).exit_code == 0
    assert len(job.pods()) == 2


def test_a_failed_pytorchjob_resumes_with_a_changed_key(bench):
    job = job_of(bench, "mended", "import os; exit(int(os.environ['CODE']))", kind="pytorchjob", env={"CODE": "2"})
    assert submit(job.file).wait().exit_code == 2
    assert explained(bench, job.name, "exited with 2").state == "failed"
    assert control.resume(locator(bench, {"cluster.env.CODE": "0"}), job.name, None).wait().exit_code == 0


@pytest.mark.parametrize("system", ["kueue", "volcano"])
def test_the_upstream_crd_accepts_a_queued_pytorchjob(bench, system):
    job = job_of(bench, "queued", kind="pytorchjob", nodes=2, queue="team", queue_system=system)
    [manifest] = submit(job.file, dry_run=True).manifests
    policy = bench.cluster.create(manifest, dry_run=True)["spec"]["runPolicy"]
    assert policy["suspend"] if system == "kueue" else policy["schedulingPolicy"]["queue"] == "team"


def test_the_upstream_crds_accept_a_trainjob_and_its_runtime(bench):
    """Nothing acts on them: the cluster has no Trainer."""
    job = job_of(bench, "v2", kind="trainjob", nodes=2, gpus=8, memory="1Gi", queue="team", queue_system="volcano")
    submitted = submit(job.file)
    runtime = bench.cluster.get(TRAINING_RUNTIME, job.name)
    assert [owner["uid"] for owner in runtime["metadata"]["ownerReferences"]] == [submitted.uid]
    assert job.on_cluster.get()["spec"]["trainer"] == {"numNodes": 2, "numProcPerNode": 8}
    # A CRD checks only the shape of the Job inside. The API server judges it in full on its own.
    [nodes] = runtime["spec"]["template"]["spec"]["replicatedJobs"]
    inner = {"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "v2"}, "spec": nodes["template"]["spec"]}
    assert bench.cluster.create(inner, dry_run=True)["spec"]["template"]["spec"]["containers"][0]["name"] == "node"

    control.suspend(locator(bench), job.name)
    assert explained(bench, job.name, "is suspended").state == "stopped"
    control.resume(locator(bench), job.name, nodes=3)
    assert bench.cluster.get(TRAINING_RUNTIME, job.name)["spec"]["mlPolicy"]["numNodes"] == 3
    assert not job.on_cluster.get()["spec"]["suspend"]
    control.delete(locator(bench), job.name)
    assert job.on_cluster.objects() == []


def test_code_on_a_volume_is_neither_imported_nor_packed(bench):
    on_volume = {
        "task": "mine:Task",
        "data": {},
        "cluster.code": "/team/code",
        "cluster.pod.spec.volumes": [{"name": "team", "persistentVolumeClaim": {"claimName": "team"}}],
        "cluster.pod.spec.containers.0.volumeMounts": [{"name": "team", "mountPath": "/team"}],
    }
    job = job_of(bench, "mounted")
    assert '"code":"/team/code"' in str(submit(job.file, on_volume).manifests)
    assert "code" not in job.output.names()
    control.delete(locator(bench), job.name)
    assert '"task":"mine:Task"' in str(control.resume(locator(bench), job.output.url, nodes=2).manifests)
