"""Which endings count for a job that is still open. The API server is a mock, and the run folder is real."""

import copy
import socket
import time

import pytest

from launcher.actions.jobs import listing
from launcher.actions.jobs.endings import get_if_in_progress
from launcher.actions.jobs.following import status_of, wait_for
from launcher.actions.jobs.waiting import TimedOut
from launcher.actions.runs.locating import Locator
from launcher.cluster import jobs
from launcher.cluster.client import Kubernetes
from launcher.cluster.jobs import ClusterJob
from launcher.manifests.fields import epoch_seconds
from launcher.manifests.names import (
    ENDING_ANNOTATION,
    ENDPOINT_ANNOTATION,
    OUTPUT_ANNOTATION,
    OWNER_ANNOTATION,
    job_labels,
)
from launcher.queues.kueue.api import QUEUE_LABEL
from tests.launcher.mock_api import STAMP, pod
from tests.support.processes import free_port
from train_entry.runs.attempts import Attempt, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import JobReference, Status
from train_entry.storage import Location

JOB = JobReference(kind="job", namespace="default", name="line")
CREATED = epoch_seconds(STAMP)


@pytest.fixture
def run(api, tmp_path):
    """The folder of the mock's job, whose one pod runs."""
    output = Location.parse(tmp_path / "run")
    RunFolder(output).mark(Status(state="pending", job=JOB))
    api.job["metadata"]["annotations"] = {OUTPUT_ANNOTATION: output.url}
    api.others = {"jobs": (200, {"metadata": {}, "items": [api.job]})}
    api.pods = [own_pod()]
    return output


def own_pod(exit_code=None, **metadata):
    ended = {"terminated": {"exitCode": exit_code, "finishedAt": time.strftime("%FT%TZ", time.gmtime())}}
    found = pod("a") if exit_code is None else pod("a", ended, "Failed" if exit_code else "Succeeded")
    found["metadata"] |= {"labels": job_labels("line", "job")} | metadata
    found["spec"]["nodeName"] = "node"
    return found


def store(output, state, started, updated, job=JOB):
    status = Status(state=state, job=job, updated=updated, exit_code=0 if state == "succeeded" else 1)
    owner = Owner(job=job, host="a", pid=1, started=started)
    RunFolder(output).attempts.write(Attempt(id="00001-aaaaaa", owner=owner, status=status))
    status.write(output / "status.json")


def listed():
    [entry] = listing.list_jobs(Kubernetes.connect())
    return entry.state


def goes_on(output):
    with pytest.raises(TimedOut):
        wait_for(Locator({}), output.url, timeout=0)
    return listed() == "running" and get_if_in_progress(ClusterJob(Kubernetes.connect(), JOB), output)


@pytest.mark.parametrize("state", ["succeeded", "failed"])
def test_every_verb_believes_a_stored_ending_while_the_pod_lingers(run, state):
    store(run, state, CREATED + 5, time.time())
    assert status_of(Locator({}), run.url)[0].state == listed() == wait_for(Locator({}), run.url, 0).state == state
    assert get_if_in_progress(ClusterJob(Kubernetes.connect(), JOB), run) is None


def test_list_believes_the_run_of_a_job_that_failed_after_it_had_succeeded(api, run):
    store(run, "succeeded", CREATED + 5, time.time())
    api.job["status"] = {"conditions": [{"type": "Failed", "status": "True"}]}
    assert status_of(Locator({}), run.url)[0].state == listed() == "succeeded"


@pytest.mark.parametrize("state", ["succeeded", "failed"])
@pytest.mark.parametrize("updated", [CREATED - 10, CREATED + 0.5, CREATED + 10], ids=["before", "at once", "after"])
def test_no_verb_believes_the_ending_that_an_earlier_jobs_pod_stored(run, state, updated):
    store(run, state, CREATED - 60, updated)
    assert goes_on(run)
    assert status_of(Locator({}), run.url)[0].state == "pending"


@pytest.mark.parametrize(("earlier", "condition", "code"), [("succeeded", "Failed", 1), ("failed", "Complete", 0)])
def test_a_job_that_stored_nothing_ends_in_its_own_way_and_not_as_the_earlier_one(api, run, earlier, condition, code):
    store(run, earlier, CREATED - 60, CREATED - 10)
    api.job["status"] = {"conditions": [{"type": condition, "status": "True"}]}
    waited = wait_for(Locator({}), run.url, 0)
    assert waited.exit_code == code and status_of(Locator({}), run.url)[0].state == listed() == waited.state


def test_a_job_that_is_deleted_during_the_wait_does_not_inherit_an_earlier_success(api, run):
    store(run, "succeeded", CREATED - 60, CREATED - 10)
    api.on_request = lambda last: last == "pods" and api.job["metadata"].update(uid="another")
    assert wait_for(Locator({}), run.url, 30).exit_code == 143


@pytest.mark.parametrize(("code", "state"), [(0, "succeeded"), (1, "failed"), (2, "failed"), (143, "pending")])
def test_a_pods_exit_code_is_enough_without_the_run_folder(api, run, code, state):
    api.job["metadata"]["annotations"][OUTPUT_ANNOTATION] = "/on/the/pods/volume"
    api.pods = [own_pod(code)]
    assert listed() == state


@pytest.mark.parametrize("metadata", [{"creationTimestamp": "2025-01-01T00:00:00Z"}, {"deletionTimestamp": STAMP}])
def test_the_exit_of_an_earlier_jobs_pod_or_of_a_deleted_one_ends_nothing(api, run, metadata):
    api.pods.append(own_pod(1, **metadata))
    assert goes_on(run)


@pytest.fixture
def stranded(api, run, monkeypatch):
    """Leaves the job open long after its run's success, with a pod that never goes, as on a node that is down."""
    monkeypatch.setattr(jobs, "_SLACK_SECONDS", 0)
    store(run, "succeeded", CREATED + 5, CREATED + 10)
    api.job |= {"apiVersion": "batch/v1", "kind": "Job"}
    api.job["spec"]["template"] = {"metadata": {}, "spec": {}}
    api.pods = [own_pod(deletionTimestamp=STAMP)]


def test_list_suspends_a_job_whose_node_is_down_and_does_not_wait_for_the_pod(api, stranded):
    assert listed() == "succeeded"
    suspension, note = (body for _, body in api.changes)
    assert suspension["spec"] == {"suspend": True} and ENDING_ANNOTATION in note["metadata"]["annotations"]


def test_list_takes_such_a_job_out_of_a_kueue_queue(api, stranded):
    api.job["metadata"]["labels"][QUEUE_LABEL] = "team"
    assert listed() == "succeeded"
    assert [(method, body["preconditions"]) for method, body in api.changes] == [("DELETE", {"uid": "1"})]


def test_a_job_that_has_taken_the_name_since_the_listing_is_spared(api, stranded, messages):
    api.job["metadata"]["labels"][QUEUE_LABEL] = "team"
    api.job = copy.deepcopy(api.job)
    api.job["metadata"]["uid"] = "successor"
    assert listed() == "succeeded"
    assert api.changes == [] and not messages.messages


def test_the_guard_keeps_list_from_somebody_elses_job_and_names_a_command_that_works(
    api, stranded, messages, monkeypatch
):
    monkeypatch.setattr(Kubernetes, "user", lambda _: "bob")
    api.job["metadata"]["annotations"][OWNER_ANNOTATION] = "ada"
    assert listed() == "succeeded" and api.changes == []
    assert "`podtrain delete line -n default` frees its quota. It belongs to ada" in messages.text


def on_s3(api, monkeypatch, port, is_the_users):
    endpoint = f"http://127.0.0.1:{port}"
    api.job["metadata"]["annotations"] = {OUTPUT_ANNOTATION: "s3://bucket/run", ENDPOINT_ANNOTATION: endpoint}
    monkeypatch.setenv("AWS_ENDPOINT_URL", endpoint if is_the_users else f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "key")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "secret")


def test_list_does_without_a_store_that_refuses_it(api, run, monkeypatch, messages):
    monkeypatch.setattr(listing, "STORE_SECONDS", 120)
    on_s3(api, monkeypatch, free_port(), is_the_users=True)
    assert listed() == "running" and not messages.messages


def test_list_does_not_wait_for_a_silent_store(api, run, monkeypatch, messages):
    monkeypatch.setattr(listing, "STORE_SECONDS", 0.1)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        on_s3(api, monkeypatch, silent.getsockname()[1], is_the_users=True)
        assert listed() == "running" and "slow or silent" in messages.text


def test_list_sends_no_credentials_to_an_endpoint_that_only_a_job_names(api, run, monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as other:
        on_s3(api, monkeypatch, other.getsockname()[1], is_the_users=False)
        assert listed() == "running"
        other.setblocking(False)
        with pytest.raises(BlockingIOError):
            other.accept()
