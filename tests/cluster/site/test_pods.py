"""What a pod is given, and what becomes of its exit code. A short script takes the supervisor's place."""

import json

import pytest

from launcher import submit
from launcher.manifests.resources import PYTORCHJOB
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.stand_ins.controller import SERVICE

pytestmark = pytest.mark.cluster

KINDS = ("job", "pytorchjob")
AWKWARD = "$(HOME) $$ 'no' \"1e-4\"\n{{ é }}"

# Reports on its surroundings, and then stays. Like the supervisor, it takes a moment to exit on SIGTERM.
REPORT = """
import getpass, json, os, signal, socket, sys, tempfile, time
signal.signal(signal.SIGTERM, lambda *_: time.sleep(2) or sys.exit(143))
for folder in ("/tmp", "/dev/shm", *map(os.environ.get, ("HOME", "HF_HOME", "PODTRAIN_CACHE"))):
    os.makedirs(folder, exist_ok=True)
    tempfile.TemporaryFile(dir=folder).close()
print(json.dumps({
    "env": {name: value for name, value in os.environ.items() if not name.startswith("AWS_")},
    "has_key": "AWS_SECRET_ACCESS_KEY" in os.environ,
    "has_token": os.path.exists("/var/run/secrets/kubernetes.io/serviceaccount/token"),
    "process": [os.getpid(), os.getuid(), getpass.getuser()],
    "address": socket.gethostbyname(socket.gethostname()),
}))
time.sleep(600)
"""
FAIL_ON_NODE_1 = """
import os, signal, sys, time
signal.signal(signal.SIGTERM, lambda *_: sys.exit(143))
if os.environ["PET_NODE_RANK"] == "1":
    open("/dev/termination-log", "w").write("cannot read the store")
    sys.exit(2)
time.sleep(600)
"""


@pytest.fixture(scope="module")
def jobs(bench, banking):
    """All at once, since each mostly waits for Kubernetes."""
    values = banking | {"data": banking["data"] | {"text": AWKWARD, "train": bench.store / "train.csv"}}
    values["data"]["train"].write("only pods would read this")
    jobs = {}
    for kind in KINDS:
        for name, script, nodes in (("stays", REPORT, 2), ("fails", FAIL_ON_NODE_1, 2), ("dies", "exit(137)", 1)):
            job = bench.job(f"{name}-{kind}", values, script=script, kind=kind, nodes=nodes, env={"NOTE": AWKWARD})
            jobs[name, kind] = job, submit(job.file)
    return jobs


def report_of(job, pod) -> dict:
    return json.loads(eventually(lambda: job.log(pod), f"the report of {pod.name}"))


@pytest.mark.parametrize("kind", KINDS)
def test_each_pod_knows_its_place_and_gets_users_text_unchanged(bench, jobs, kind):
    job, _ = jobs["stays", kind]
    reports = [report_of(job, job.running_pod(node)) for node in (0, 1)]
    for node, report in enumerate(reports):
        env = report["env"]
        assert [env["PET_NNODES"], env["PET_NODE_RANK"], env["PET_NPROC_PER_NODE"]] == ["2", str(node), "1"]
        assert env["PODTRAIN_POD_IP"] == report["address"]
        identity = [env[f"PODTRAIN_{name}"] for name in ("JOB_KIND", "NAMESPACE", "JOB_NAME")]
        assert identity == [kind, bench.namespace, job.name]
        assert env["NOTE"] == json.loads(env["PODTRAIN_EXPERIMENT"])["data"]["text"] == AWKWARD
        assert report["process"] == [1, 1000, "podtrain"]
        assert report["has_key"] and not report["has_token"]


@pytest.mark.parametrize("kind", KINDS)
def test_an_evicted_pod_is_replaced_only_once_it_has_ended(jobs, kind):
    job, _ = jobs["stays", kind]
    master, worker = job.running_pod(0), job.running_pod(1)
    report_of(job, worker)
    job.evict(worker)

    def is_replaced() -> bool:
        pods = job.on_cluster.pods()
        assert sum(pod["status"]["phase"] in ("Pending", "Running") for pod in pods) <= 2
        return job.pods().get(1, worker).uid != worker.uid

    eventually(is_replaced, "a new pod")
    assert report_of(job, job.running_pod(1, replacing=worker))["env"]["PET_NODE_RANK"] == "1"
    assert job.pods()[0] == master
    assert job.on_cluster.get_if_active()


@pytest.mark.parametrize("kind", KINDS)
def test_a_killed_pod_is_replaced_and_not_held_against_the_job(jobs, kind):
    job, _ = jobs["dies", kind]
    seen = set()
    eventually(
        lambda: seen.update(pod["metadata"]["uid"] for pod in job.on_cluster.pods()) or len(seen) > 1, "two pods"
    )
    active = job.on_cluster.get_if_active()
    assert active and not active["status"].get("failed")
    job.bench.cluster.delete(job.on_cluster.kind.resource, active)


@pytest.mark.parametrize("kind", KINDS)
def test_waiting_ends_when_the_job_is_deleted(jobs, kind):
    job, submission = jobs["dies", kind]
    job.bench.kubectl("delete", kind, job.name, "--ignore-not-found").finish()
    status = submission.wait()
    assert (status.state, status.exit_code) == ("stopped", 143) and "was deleted" in status.reason


@pytest.mark.parametrize("kind", KINDS)
def test_exit_2_on_one_pod_fails_the_job_and_frees_the_others(jobs, kind):
    job, submission = jobs["fails", kind]
    status = submission.wait()
    assert (status.state, status.exit_code) == ("failed", 2)
    assert status.reason.endswith("exited with 2: cannot read the store")
    eventually(lambda: [pod.exit_code for pod in job.pods().values()] == [2], "only the failed pod to be left")


def test_a_suspended_pytorchjob_gives_up_its_pods_and_gets_them_back(bench, jobs):
    job, _ = jobs["stays", "pytorchjob"]
    master = job.running_pod(0)

    def suspend(value: bool) -> None:
        path = bench.cluster.path(PYTORCHJOB, job.name)
        bench.cluster.request("PATCH", path, {"spec": {"runPolicy": {"suspend": value}}})

    suspend(True)
    eventually(lambda: not job.pods(), "the pods to go")
    assert bench.cluster.get(SERVICE, master.name) is None
    assert job.on_cluster.get_if_active()
    suspend(False)
    assert job.running_pod(0, replacing=master).name == master.name
