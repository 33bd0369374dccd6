"""Orders of events among a job's supervisors that real pods meet too seldom for a test to wait for them."""

import signal
import socket

import pytest

from train_entry import load_experiment
from train_entry.errors import Superseded
from train_entry.runs.attempts import Attempts, Owner
from train_entry.runs.outcome import Outcome
from train_entry.runs.status import JobReference
from train_entry.storage import retry_policy
from train_entry.supervision.peer_watcher import PeerWatcher
from train_entry.supervision.supervisor import Supervisor
from train_entry.supervision.torchrun import Topology

INTERRUPTED = Outcome(ending="interrupted")


@pytest.fixture
def pod(tmp_path, monkeypatch):
    """Makes the supervisor of a node, which starts no workers."""
    (tmp_path / "data.csv").write_text("x,y\n1,2\n")
    data = {"train": tmp_path / "data.csv", "features": "x", "targets": "y"}
    values = {"name": "a", "task": "probe", "output": tmp_path / "run", "data": data, "train": {"epochs": 1}}
    experiment = load_experiment(values | {"optimizer": {"lr": 0.1}})
    owner, made = Owner.this_process(JobReference(kind="job", namespace="n", name="a")), []
    monkeypatch.setattr(retry_policy, "seconds", retry_policy.seconds)
    monkeypatch.setattr(signal, "signal", lambda *_: None)
    yield lambda node: made.append(Supervisor(experiment, Topology(1, 3, node), owner, None)) or made[-1]
    for supervisor in made:
        if supervisor._claim:
            supervisor._claim.abandon()


@pytest.mark.parametrize("write", ["write", "record_start"])
def test_an_eviction_while_an_attempt_is_opened_is_no_failure(pod, monkeypatch, write):
    evicted, original = pod(0), getattr(Attempts, write)

    def then_signal(*arguments):
        original(*arguments)
        evicted._on_signal(signal.SIGTERM, None)

    with monkeypatch.context() as patch:
        patch.setattr(Attempts, write, then_signal)
        assert evicted.run().exit_code == 143
    assert pod(0).peers.reckon(print).failures == 0


def test_a_worker_that_wakes_up_does_not_declare_its_successor_dead(pod):
    master, old = pod(0), pod(1)
    first = master._lead()
    old._follow()
    new = pod(1)
    new.peers._settle_namesake(first, *new.peers.attempts.nodes(first))
    master._record(INTERRUPTED)
    second = master._lead()
    assert new._follow() == second
    with pytest.raises(Superseded):
        old._follow()
    assert master.peers.attempts.outcomes(second) == {}


def test_a_master_that_wakes_up_does_not_take_the_run_back(pod):
    old = pod(0)
    old._lead()
    old._record(INTERRUPTED)
    new = pod(0)
    current = new._lead()
    assert old.run().exit_code == 143
    assert new.peers.attempts.newest().id == current and new.peers.attempts.outcomes(current) == {}


def test_a_pod_that_reads_the_experiment_differently_says_so_and_does_not_wait_for_ever(pod):
    pod(0)._lead()
    upgraded = pod(1)
    upgraded.peers._digest, upgraded.peers._handover_seconds = "another", 0.1
    outcome = upgraded.run()
    assert outcome.exit_code == 2 and "image changes under its tag" in outcome.reason


def test_the_lookout_learns_of_a_crash_that_is_recorded_after_a_lost_contact(pod):
    attempt, watcher = pod(0)._lead(), pod(1)
    lookout = PeerWatcher(watcher.peers, attempt, lambda: None)
    for node, outcome in ((2, INTERRUPTED), (0, Outcome(ending="crashed"))):
        watcher.peers.attempts.record_outcome(attempt, node, outcome)
        lookout.look()
        assert lookout.peer_ending == outcome.ending


@pytest.mark.parametrize(
    ("error", "answers"), [(ConnectionRefusedError, True), (TimeoutError, False), (socket.gaierror, False)]
)
def test_a_name_that_still_leads_to_the_old_master_is_waited_out(monkeypatch, error, answers):
    def connect(*arguments, **options):
        raise error

    monkeypatch.setattr(socket, "create_connection", connect)
    assert Topology(1, 2, 1, "master", 23456).master_answers() == answers
