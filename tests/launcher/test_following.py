"""Following a job through faults that a real API server cannot be made to have on cue. The server is a mock."""

import json
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer
from urllib.parse import parse_qsl, urlsplit

import pytest

from launcher.actions.following import show_logs, status_of, wait_for
from launcher.actions.locating import Locator
from launcher.cluster import waiting
from launcher.cluster.client import Kubernetes
from launcher.manifests.names import job_labels
from launcher.manifests.resources import POD
from train_entry.runs.folder import RunFolder
from train_entry.runs.status import JobReference, Status
from train_entry.storage import Location

JOB = JobReference(kind="job", namespace="default", name="line")
STAMP = "2026-01-01T00:00:00Z"


def pod(name, state=None, phase="Running"):
    index = {"batch.kubernetes.io/job-completion-index": "0"}
    return {
        "metadata": {"name": name, "uid": name, "creationTimestamp": STAMP, "annotations": index},
        "spec": {},
        "status": {"phase": phase, "containerStatuses": [{"name": "pytorch", "state": state or {"running": {}}}]},
    }


class Handler(BaseHTTPRequestHandler):
    """Serves one pod a page. `server.faults` befall the next requests for a later page or a log."""

    def do_GET(self):
        server, url = self.server, urlsplit(self.path)
        query, last = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        server.on_request(last)
        fault = server.faults.pop(0) if server.faults and ("continue" in query or last == "log") else None
        status, body = 404, {}
        if fault == 410:
            status, body = 410, {"message": "The provided continue parameter is too old"}
        elif last == "line":
            status, body = 200, server.job
        elif last in server.others:
            status, body = server.others[last]
        elif last == "log":
            status, body = 200, server.logs[url.path.split("/")[-2]]
        elif last == "pods":
            start = int(query.get("continue", 0))
            end = start + 1 if "limit" in query else len(server.pods)
            more = {"continue": str(end)} if end < len(server.pods) else {}
            status, body = 200, {"metadata": more, "items": server.pods[start:end]}
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(status)
        self.send_header("Content-Length", str(len(content)))
        self.end_headers()
        self.wfile.write(content[: len(content) // 2] if fault == "drop" else content)

    def log_message(self, *arguments):
        pass


@pytest.fixture
def api(tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "POLL_SECONDS", 0.01)
    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        metadata = {"name": "line", "uid": "1", "creationTimestamp": STAMP, "labels": job_labels("line", "job")}
        server.job = {"metadata": metadata, "spec": {"completions": 1}, "status": {}}
        server.pods, server.faults, server.logs, server.on_request = [], [], {}, lambda last: None
        server.others = {}
        config = {
            "current-context": "lab",
            "clusters": [{"name": "lab", "cluster": {"server": f"http://127.0.0.1:{server.server_port}"}}],
            "users": [{"name": "me", "user": {"token": "a"}}],
            "contexts": [{"name": "lab", "context": {"cluster": "lab", "user": "me"}}],
        }
        (tmp_path / "kubeconfig").write_text(json.dumps(config))
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def run(tmp_path):
    RunFolder(Location.parse(tmp_path / "run")).mark(Status(state="pending", job=JOB))
    return str(tmp_path / "run")


def complete(api):
    api.job["status"] = {"conditions": [{"type": "Complete", "status": "True"}]}


@pytest.mark.parametrize("faults", [[], [None, 410]])
def test_a_list_has_each_item_once_even_if_its_pages_expire(api, faults):
    api.pods, api.faults = [pod(name) for name in "abcd"], list(faults)
    assert [found["metadata"]["name"] for found in Kubernetes.connect().find(POD)] == list("abcd")
    assert api.faults == []


def test_waiting_survives_a_dropped_connection_and_a_410(api, run, messages):
    api.pods, api.faults = [pod("a"), pod("b")], ["drop", 410, "drop"]
    api.on_request = lambda last: api.faults or complete(api)
    assert wait_for(Locator({}), run, timeout=30).exit_code == 0
    assert "Retrying" in messages.text


def test_waiting_can_time_out(api, run):
    with pytest.raises(waiting.TimedOut, match="It goes on"):
        wait_for(Locator({}), run, timeout=0)


def test_a_followed_log_has_each_line_once_across_a_drop_and_a_replaced_pod(api, run):
    one, two = (f"2026-01-01T00:00:00.{n}00000000Z line {n}\n" for n in (1, 2))
    api.pods, api.logs, shown = [pod("a")], {"a": one, "b": one.replace("line 1", "line 3")}, []

    def show(node, line):
        shown.append(line)
        if line == "line 1":
            api.logs["a"], api.faults = one + two, ["drop"]
        elif line == "line 2":
            api.pods = [pod("b")]
        else:
            complete(api)

    show_logs(Locator({}), run, show, node=None, follow=True)
    assert shown == ["line 1", "line 2", "line 3"] and api.faults == []


def test_status_explains_an_oom_kill(api, run):
    api.pods = [pod("a", {"terminated": {"exitCode": 137, "reason": "OOMKilled"}}, "Failed")]
    status, [row] = status_of(Locator({}), run)
    assert "ran out of memory. Raise cluster.memory" in status.reason and row["exit_code"] == 137


RETRYING = "warning: Cannot read s3://bucket/run/run.json (Connection refused); retrying."
LATER = "2100-01-01T00:00:00Z"


@pytest.mark.parametrize(
    ("lines", "reason"),
    [
        ([f"{STAMP} {RETRYING}"], "Pod b cannot reach the store, and keeps trying. Cannot read s3://bucket/run/"),
        ([f"{LATER} {RETRYING}", f"{LATER[:-1]}.5Z step 7/9"], "Pod b cannot reach the store"),
        ([f"{STAMP} warning: Cannot fetch a/b from the hub (503); retrying."], "Pod b cannot reach the Hugging Face"),
        ([f"{STAMP} {RETRYING}", f"{STAMP[:-1]}.5Z Plan: 9 steps"], "The pods are starting."),
    ],
    ids=["last line", "since the last stored status", "the hub", "recovered"],
)
def test_status_reads_an_outage_from_the_log_of_any_pod(api, run, lines, reason):
    api.pods, api.logs = [pod("a"), pod("b")], {"a": "", "b": "".join(f"{line}\n" for line in lines)}
    assert status_of(Locator({}), run)[0].reason.startswith(reason)


KUEUE = {"kueue.x-k8s.io": (200, {"preferredVersion": {"groupVersion": "kueue.x-k8s.io/v1beta1"}})}
CHECKED = {"status": {"admissionChecks": [{"state": "Pending", "message": "Waiting for\nnew nodes"}]}}


@pytest.mark.parametrize(
    ("answers", "reason"),
    [
        ({}, "the cluster has no Kueue. Remove cluster.queue."),
        (KUEUE | {"workloads": (403, {})}, "you need the right to list workloads"),
        (KUEUE | {"workloads": (200, {"metadata": {}, "items": []})}, "lists batch/job in its setting"),
        (KUEUE | {"workloads": (200, {"metadata": {}, "items": [{}]})}, "has not admitted it yet."),
        (KUEUE | {"workloads": (200, {"metadata": {}, "items": [CHECKED]})}, "Kueue says: Waiting for new nodes."),
    ],
    ids=["no Kueue", "an older Role", "no Workload", "not judged yet", "an admission check"],
)
def test_status_says_what_it_can_of_a_queued_job(api, run, answers, reason):
    api.job["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] = "team"
    api.job["spec"]["suspend"], api.others = True, answers
    assert reason in status_of(Locator({}), run)[0].reason


def test_a_suggested_command_keeps_the_context(api, run):
    api.job["spec"]["suspend"] = True
    assert "`podtrain resume line -n default --context lab`" in status_of(Locator({}, "lab"), run)[0].reason


def test_status_does_without_a_cluster_that_is_down(api, run, messages):
    api.shutdown()
    api.server_close()
    status, pods = status_of(Locator({}), run)
    assert (status.state, status.job, pods) == ("pending", JOB, [])
    [warning] = messages.messages
    assert "Cannot reach the cluster" in warning
