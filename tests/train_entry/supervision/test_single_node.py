"""Orders of events in a job of one pod that real pods meet too seldom for a test to wait for them."""

import signal

import pytest

from train_entry import load_experiment
from train_entry.errors import Superseded
from train_entry.runs.attempts import Attempts, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import JobReference
from train_entry.storage import retry_policy
from train_entry.supervision.signals import Signals
from train_entry.supervision.single_node import SingleNode
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.topology import Topology

INTERRUPTED = Outcome(ending="interrupted")
OWNER = Owner.this_process(JobReference(kind="job", namespace="n", name="a"))


@pytest.fixture
def experiment(tmp_path, monkeypatch):
    (tmp_path / "data.csv").write_text("x,y\n1,2\n")
    data = {"train": tmp_path / "data.csv", "features": "x", "targets": "y"}
    monkeypatch.setattr(retry_policy, "seconds", retry_policy.seconds)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    experiment = load_experiment({"name": "a", "task": "probe", "output": tmp_path / "run", "data": data})
    yield experiment
    RunFolder(experiment.output).overwrite(OWNER)  # which ends the threads that refresh the claims


@pytest.fixture
def attempts(experiment):
    return RunFolder(experiment.output).attempts


@pytest.fixture
def pod(experiment):
    return lambda: SingleNode(experiment, 1, OWNER, Signals())


@pytest.mark.parametrize("write", ["write", "record_start"])
def test_an_eviction_while_an_attempt_is_opened_is_no_failure(experiment, pod, monkeypatch, write):
    evicted, original = Supervisor(experiment, Topology(1), OWNER, None), getattr(Attempts, write)

    def then_signal(*arguments):
        original(*arguments)
        evicted.signals.handle(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Attempts, write, then_signal)
        assert evicted.run().exit_code == 143
    assert pod().count_failures().failures == 0


def test_a_pod_that_wakes_up_does_not_take_the_run_back(pod, attempts):
    old = pod()
    old.next_attempt()
    old.end_attempt(INTERRUPTED)
    current = pod().next_attempt()
    with pytest.raises(Superseded):
        old.next_attempt()
    assert attempts.newest().id == current and attempts.outcomes(current) == {}
