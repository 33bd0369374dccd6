"""The job's clock, the pod's limits, and what the log says of NCCL."""

import os
import signal
import time
from unittest import mock

import pytest

from train_entry import load_experiment
from train_entry.config.cluster import Cluster
from train_entry.distributed.devices import is_device_fault
from train_entry.runs.attempts import Attempt, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.groups import Member, NodeRecord
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import JobReference, Status
from train_entry.storage import retry_policy
from train_entry.supervision.decisions import count_failures, next_node_record, reason_to_keep_out
from train_entry.supervision.limits import LimitWatcher, PodLimits
from train_entry.supervision.reporting.nccl_log import NcclLog
from train_entry.supervision.signals import Signals
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.topology import Topology

POD = Topology(1, in_pod=True)


def watcher(make, limits=None, uid="a", **cluster):
    experiment = load_experiment(make("probe") | {"cluster": cluster})
    return LimitWatcher(experiment, uid, limits or PodLimits(), 0, Signals(POD))


def test_the_deadlines_clock_outlasts_a_pod_and_starts_again_with_each_submission(make, monkeypatch):
    start = time.time()
    monkeypatch.setattr(time, "time", lambda: start)
    first = watcher(make, deadline_seconds=100)
    monkeypatch.setattr(time, "time", lambda: start + 90)
    replacement = watcher(make, deadline_seconds=100)
    assert first.passed_limit(start + 95) is replacement.passed_limit(start + 95) is None
    assert replacement.passed_limit(start + 110).ending == "fatal"
    assert watcher(make, uid="namesake", deadline_seconds=100).passed_limit(start + 110) is None

    monkeypatch.setattr(time, "time", lambda: start + 200)
    folder = RunFolder(load_experiment(make("probe")).output)
    folder.mark_submitted({"name": "a"}, JobReference(kind="job", namespace="a", name="a"))
    assert watcher(make, uid="namesake", deadline_seconds=100).passed_limit(start + 290) is None


def test_a_deadline_that_passes_before_the_first_attempt_is_recorded(make):
    experiment = load_experiment(make("probe"))
    job = JobReference(kind="job", namespace="a", name="a")
    supervisor = Supervisor(experiment, POD, Owner.this_process(job), None)
    supervisor.signals.cause = Outcome(ending="fatal", reason="the deadline")
    supervisor.signals.received.append(signal.SIGTERM)
    with mock.patch("signal.signal"), mock.patch.object(retry_policy, "seconds", 5):
        assert supervisor.run().exit_code == 1
    status = RunFolder(experiment.output).status()
    assert (status.state, status.reason) == ("failed", "the deadline")


def test_a_limit_on_time_or_disk_is_a_failure_that_needs_a_new_pod(make, tmp_path):
    folders = [tmp_path / name for name in "ab"]
    limited = watcher(make, PodLimits(seconds=60, disk=[(list(map(str, folders)), 3 << 19)]))
    for folder in folders:
        assert limited.passed_limit(50) is None
        (folder / "deep").mkdir(parents=True)
        (folder / "deep/file").write_bytes(os.urandom(1 << 20))
    assert (
        "has 2 MiB in" in limited.passed_limit(50).reason and "activeDeadlineSeconds" in limited.passed_limit(58).reason
    )
    assert limited.passed_limit(50).needs_new_pod


@pytest.mark.parametrize(
    ("message", "is_fault"),
    [
        ("CUDA error: uncorrectable ECC error encountered", True),
        ("CUDA error: unspecified launch failure", True),
        ("CUDA error: device-side assert triggered", False),
        ("mat1 and mat2 shapes cannot be multiplied", False),
    ],
)
def test_only_a_fault_of_the_gpu_asks_for_another(message, is_fault):
    assert is_device_fault(RuntimeError(message)) == is_fault


@pytest.mark.gpu_coverage
def test_the_log_names_nccls_network_once_from_a_stand_in_for_its_file(tmp_path):
    log = NcclLog(tmp_path)
    assert log.variables({"NCCL_DEBUG": "WARN"}) == {} and log.new_line() == ""
    file = tmp_path / log.variables({})["NCCL_DEBUG_FILE"].replace("%p", "7")
    file.write_text("pod:7:7 [0] NCCL INFO NET/IB : No device found.\npod:7:7 [0] NCCL INFO Using network Socket\n")
    assert [log.new_line(), log.new_line()] == ["NCCL uses the network Socket (plain TCP) between nodes.\n", ""]


@pytest.mark.parametrize(("is_at_limit", "failures"), [(True, 2), (False, 0)])
def test_a_new_checkpoint_forgives_a_broken_gpu_and_not_a_limit(is_at_limit, failures):
    last = Attempt(id="00001-aaaaaa", owner=Owner.this_process(), status=Status(state="stopped"), failures=1)
    assert count_failures(last, Outcome.failure_of_pod("a", is_at_limit), newest_checkpoint=5) == failures


def test_of_several_nodes_one_that_keeps_passing_a_limit_is_kept_out_though_it_trains():
    member = Member(0, 1, "", 0)
    record = next_node_record(NodeRecord(instance="a", member=member, passed_probation=True, limits_passed=3), member)
    assert reason_to_keep_out(record, Cluster(max_failures=4)) is None
    assert reason_to_keep_out(record, Cluster(max_failures=3)) == "Its pods passed a limit 3 times."
