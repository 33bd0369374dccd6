"""`kind: trainjob`, under the stand-ins for Trainer and Kueue and their webhooks."""

import contextlib
import re
import shlex
import threading

import pytest
import yaml

from deploy.chart import rendered
from launcher import render, submit
from launcher.actions.jobs import control
from launcher.actions.jobs.listing import list_jobs
from launcher.cluster.client import Kubernetes
from launcher.manifests.resources import JOB, QUOTA, TRAINING_RUNTIME
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.helm import Release
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.stand_ins.controller import SERVICE
from tests.cluster.harness.stand_ins.webhooks import KUEUE, TRAINER, refusal_without_runtime
from tests.cluster.harness.verbs import STAY, explained, job_of, locator
from train_entry.errors import InputError

pytestmark = [pytest.mark.cluster, pytest.mark.usefixtures("webhooks")]

LAG_SECONDS = 2


def assert_nothing_is_left(job):
    cluster = job.bench.cluster
    assert job.on_cluster.objects() == job.on_cluster.pods() == []
    assert cluster.get(JOB, f"{job.name}-node-0") is None
    eventually(lambda: cluster.get(SERVICE, job.name) is None, "the Service to go")


@contextlib.contextmanager
def slow_deletion(monkeypatch):
    """Holds each deleted object for a second with a finalizer, as a busy garbage collector would hold it."""
    delete = Kubernetes.delete

    def delete_slowly(cluster, resource, manifest):
        def set_finalizers(finalizers):
            cluster.patch(resource, manifest["metadata"]["name"], {"metadata": {"finalizers": finalizers}})

        set_finalizers(["example.test/slow"])
        delete(cluster, resource, manifest)
        timer = threading.Timer(1, set_finalizers, [None])
        timer.start()
        timers.callback(timer.join)

    with contextlib.ExitStack() as timers, monkeypatch.context() as patches:
        patches.setattr(Kubernetes, "delete", delete_slowly)
        yield


def test_the_upstream_crds_accept_a_large_trainjob_and_its_runtime(bench):
    job = job_of(bench, "large", kind="trainjob", nodes=2, gpus=8, memory="1Gi")
    submitted = submit(job.file)
    runtime = bench.cluster.get(TRAINING_RUNTIME, job.name)
    assert [owner["uid"] for owner in runtime["metadata"]["ownerReferences"]] == [submitted.uid]
    assert job.on_cluster.get()["spec"]["trainer"] == {"numNodes": 2, "numProcPerNode": 8}
    eventually(lambda: len(job.pods()) == 2, "the API server to accept the Job inside, and its pods")


@pytest.mark.parametrize(
    ("first", "wording"),
    [(TRAINER, None), (KUEUE, None), (KUEUE, "no template is named {name}")],
    ids=["trainer", "kueue", "reworded"],
)
def test_submit_outlasts_a_lagging_cache_whichever_webhook_answers_first(bench, webhooks, first, wording):
    webhooks.first, webhooks.cache.lag = first, LAG_SECONDS
    webhooks.refusals[first] = wording or webhooks.refusals[first]
    eventually(lambda: first in refusal_without_runtime(bench.cluster), "that webhook's refusal to be passed on")
    job = job_of(bench, f"lagging-{first[:4]}-{bool(wording):d}", kind="trainjob")
    submit(job.file, dry_run=True)
    assert job.on_cluster.objects() == job.output.names() == []
    assert submit(job.file).wait(timeout=120).exit_code == 0
    assert ("CREATE", job.name, False) in webhooks.refused


def test_a_runtime_that_is_never_seen_leaves_nothing_on_the_cluster(bench, webhooks, monkeypatch):
    monkeypatch.setattr("launcher.cluster.jobs.CACHE_LAG_SECONDS", 1)
    webhooks.cache.lag = 1000
    job = job_of(bench, "unseen", kind="trainjob")
    with slow_deletion(monkeypatch):
        with pytest.raises(InputError, match=r"denied the request.*not found"):
            submit(job.file)
        assert_nothing_is_left(job)
    assert "its job was not created" in job.run.status().reason


def test_a_refusal_by_the_sites_own_policy_comes_before_any_write(bench, webhooks):
    job = job_of(bench, "forbidden", kind="trainjob")
    webhooks.policy_refusal = "a cost centre is required"
    with pytest.raises(InputError, match=r"a cost centre is required\.$"):
        submit(job.file)
    assert job.on_cluster.objects() == job.output.names() == []


@pytest.mark.parametrize(
    ("resource", "controller"),
    [("configmaps", "Trainer"), ("jobs.batch", "JobSet"), pytest.param("services", "JobSet", marks=pytest.mark.long)],
)
def test_status_gives_a_refusal_that_is_only_in_an_event(bench, tmp_path, resource, controller):
    with contextlib.closing(Bench(bench.settings, tmp_path)) as own:
        quota = {"metadata": {"name": "none"}, "spec": {"hard": {f"count/{resource}": "0"}}}
        own.cluster.request("POST", own.cluster.path(QUOTA), quota)
        eventually(lambda: own.cluster.get(QUOTA, "none")["status"].get("used"), "the quota to be counted")
        submit(job_of(own, "refused", kind="trainjob").file)
        reason = explained(own, "refused", f"{controller} cannot create the job's objects: ").reason
        assert f"exceeded quota: none, requested: count/{resource}=1" in reason


def test_a_suspended_job_is_replaced_and_a_running_one_is_deleted_whole(bench):
    job = job_of(bench, "cycled", STAY, kind="trainjob")
    first = submit(job.file)
    pod = job.running_pod(0)
    control.suspend(locator(bench), job.name)
    assert explained(bench, job.name, "is suspended").state == "stopped"
    assert control.resume(locator(bench), job.name, nodes=2).uid != first.uid
    job.running_pod(0, replacing=pod)
    job.running_pod(1)
    control.delete(locator(bench), job.name)
    assert_nothing_is_left(job)


def test_a_replacement_never_gets_the_old_runtime_from_a_lagging_cache(bench, webhooks):
    webhooks.cache.lag = 2 * LAG_SECONDS
    job = job_of(bench, "mended", "import os; exit(int(os.environ['CODE']))", kind="trainjob", env={"CODE": "2"})
    assert submit(job.file).wait(timeout=120).exit_code == 2
    assert submit(job.file, {"cluster.env.CODE": "0"}).wait(timeout=120).exit_code == 0


@pytest.mark.parametrize("verb", ["delete", "resume"])
def test_a_job_that_foreground_deletion_left_stuck_is_freed(bench, webhooks, verb):
    job = job_of(bench, f"stuck-{verb}", kind="trainjob", script=STAY)
    submit(job.file)
    job.running_pod(0)
    bench.kubectl("delete", "trainjob", job.name, "--cascade=foreground", "--wait=false").finish()
    eventually(lambda: ("UPDATE", job.name, False) in webhooks.refused, "the finalizer's removal to be refused")
    assert job.on_cluster.get()["metadata"]["finalizers"] == ["foregroundDeletion"]
    assert {entry.name: entry.state for entry in list_jobs(bench.cluster)}[job.name] == "deleting"

    if verb == "resume":
        control.resume(locator(bench), job.name, nodes=None)
        job.running_pod(0)
    control.delete(locator(bench), job.name)
    assert_nothing_is_left(job)


def test_the_chart_refuses_a_new_trainjob_with_steps_that_work(bench):
    job = job_of(bench, "charted", kind="trainjob")
    (file := bench.folder / "rendered.yaml").write_text(render(job.file, {"data.train": bench.store / "line.csv"}))
    release, values = Release(bench), {"jobs": {"charted": file.read_text()}}
    refusal = release.install(values).finish(1).stderr
    steps = re.search(r"Run `kubectl (.+?)`.* again with (--[-a-z]+)", refusal)
    assert steps, refusal
    assert bench.cluster.get(TRAINING_RUNTIME, job.name) is None

    bench.kubectl(*shlex.split(steps[1].replace("FILE", str(file)))).finish()
    release.install(values, steps[2]).finish()
    assert job.ending()["type"] == "Complete"
    release.upgrade(values).finish()
    release.uninstall().finish()
    eventually(lambda: not job.on_cluster.objects(), "the job and its runtime to go")


def test_without_a_cluster_the_chart_renders_a_trainjob_unchanged(bench):
    text = render(job_of(bench, "offline", kind="trainjob").file)
    objects = rendered({"jobs": {"offline": text}}, bench.namespace)
    assert [objects["TrainingRuntime/offline"], objects["TrainJob/offline"]] == list(yaml.safe_load_all(text))
