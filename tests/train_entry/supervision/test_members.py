"""Orders of events among a job's supervisors that real pods meet too seldom for a test to wait for them."""

import itertools
import signal
import socket
import time

import pytest

from train_entry import InputError, load_experiment
from train_entry.errors import Superseded
from train_entry.runs.attempts import Attempts, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import JobReference
from train_entry.storage import retry_policy
from train_entry.supervision.members import Follower, Leader
from train_entry.supervision.peer_watcher import PeerWatcher
from train_entry.supervision.signals import Signals
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.torchrun import Topology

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
    """Makes one node of a job of three."""
    return lambda node, own=experiment: (Follower if node else Leader)(own, Topology(1, 3, node), OWNER, Signals())


@pytest.mark.parametrize("write", ["write", "record_start"])
def test_an_eviction_while_an_attempt_is_opened_is_no_failure(experiment, pod, monkeypatch, write):
    evicted, original = Supervisor(experiment, Topology(1, 3, 0), OWNER, None), getattr(Attempts, write)

    def then_signal(*arguments):
        original(*arguments)
        evicted.signals.handle(signal.SIGTERM)

    with monkeypatch.context() as patch:
        patch.setattr(Attempts, write, then_signal)
        assert evicted.run().exit_code == 143
    assert pod(0).count_failures().failures == 0


def test_a_worker_that_wakes_up_does_not_declare_its_successor_dead(pod, attempts, monkeypatch):
    leader, old = pod(0), pod(1)
    first = leader.next_attempt()
    assert old.next_attempt() == first

    def let_the_leader_go_on(seconds):
        leader.end_attempt(INTERRUPTED)
        leader.next_attempt()

    monkeypatch.setattr(time, "sleep", let_the_leader_go_on)
    second = pod(1).next_attempt()
    assert second != first and attempts.outcome(first, 1).ending == "crashed"
    with pytest.raises(Superseded):
        old.next_attempt()
    assert attempts.outcomes(second) == {}


def test_a_leader_that_wakes_up_does_not_take_the_run_back(pod, attempts):
    old = pod(0)
    old.next_attempt()
    old.end_attempt(INTERRUPTED)
    current = pod(0).next_attempt()
    with pytest.raises(Superseded):
        old.next_attempt()
    assert attempts.newest().id == current and attempts.outcomes(current) == {}


def test_a_pod_that_reads_the_experiment_differently_says_so_and_does_not_wait_for_ever(experiment, pod, monkeypatch):
    pod(0).next_attempt()
    upgraded, clock = pod(1, experiment.model_copy(update={"seed": 1})), itertools.count(step=100)
    with monkeypatch.context() as patch, pytest.raises(InputError, match="image changes under its tag"):
        patch.setattr(time, "monotonic", lambda: next(clock))
        upgraded.next_attempt()


def test_the_watcher_learns_of_a_crash_that_is_recorded_after_a_lost_contact(pod, attempts):
    attempt = pod(0).next_attempt()
    watcher = PeerWatcher(attempts, attempt, 1, lambda: None)
    for node, outcome in ((2, INTERRUPTED), (0, Outcome(ending="crashed"))):
        attempts.record_outcome(attempt, node, outcome)
        watcher.poll()
        assert watcher.peer_ending == outcome.ending


@pytest.mark.parametrize(
    ("error", "answers"), [(ConnectionRefusedError, True), (TimeoutError, False), (socket.gaierror, False)]
)
def test_a_name_that_still_leads_to_the_old_master_is_waited_out(monkeypatch, error, answers):
    def connect(*arguments, **options):
        raise error

    monkeypatch.setattr(socket, "create_connection", connect)
    assert Topology(1, 2, 1, "master", 23456).master_answers() == answers
