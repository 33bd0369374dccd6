"""`podtrain selftest --cluster`, used by somebody who holds only the chart's Role."""

import json
import signal
import time

import pytest

from launcher.cluster.jobs import find_jobs
from launcher.manifests.resources import POD
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.researcher import acting_as, install_chart

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

THEIRS = "somebody else's"


@pytest.fixture(scope="module")
def selftest(bench):
    kubeconfig = install_chart(bench, kind="job")
    (bench.store / "theirs.txt").write(THEIRS)

    def start(*flags):
        with acting_as(kubeconfig):
            return bench.podtrain("selftest", "--cluster", "--json", "--report", "report.md", *flags)

    return start


def assert_nothing_is_left(bench):
    assert not find_jobs(bench.cluster) and not bench.cluster.find(POD)
    # It counts files, since the test cluster's store goes on listing an emptied folder for a while.
    assert list(bench.store.walk()) == ["theirs.txt"] and bench.store.total_size() == len(THEIRS)


@pytest.mark.parametrize(
    ("keys", "processes"),
    [
        ([], 2),
        pytest.param(["cluster.kind=pytorchjob", "cluster.procs_per_node=2"], 4, marks=pytest.mark.long),
        pytest.param(["cluster.nodes=1"], 1, marks=pytest.mark.long),
    ],
)
def test_it_passes_through_a_deleted_pod_and_leaves_nothing(bench, selftest, keys, processes):
    command = selftest("--timeout", 600, *(f"--set={key}" for key in keys))
    seen = set()
    while command.process.poll() is None:
        seen |= {pod["metadata"]["uid"] for pod in bench.cluster.find(POD)}
        time.sleep(1)
    assert command.process.returncode == 0, (bench.folder / "report.md").read_text()

    found = json.loads(command.stdout)
    checks = {check["check"]: check for check in found["checks"]}
    assert found["facts"]["processes"] == processes and len(seen) == found["facts"]["pods"] + 1
    assert checks["deleted pod"]["detail"].startswith("the same bits as one process")
    assert checks["store from the pods"]["figures"]["write_mb_per_second"] > 0
    assert processes == 1 or checks["all-to-all"]["figures"]["gb_per_second"] > 0
    assert_nothing_is_left(bench)


@pytest.mark.long
def test_ctrl_c_removes_the_job_and_its_files(bench, selftest):
    command = selftest()
    eventually(lambda: "all-to-all: passed" in command.stderr, "the pods' first checks", 600)
    command.process.send_signal(signal.SIGINT)
    command.finish(130)
    assert "| failed |" in (report := (bench.folder / "report.md").read_text()) and "| interrupted |" in report
    assert_nothing_is_left(bench)
