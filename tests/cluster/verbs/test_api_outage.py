"""A sweep's runner while the real API server is out of reach. No pod here trains."""

import pytest

from launcher.actions.sweeping import runners
from launcher.actions.sweeping.runners import ClusterRunner
from launcher.cluster.client import Kubernetes, Unreachable
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.researcher import through_relay
from tests.cluster.harness.verbs import job_of
from train_entry import load_experiment

pytestmark = pytest.mark.cluster


@pytest.fixture
def relay(bench):
    with through_relay(bench) as relay:
        yield relay


def cut(relay, runner_call, messages):
    """Cuts the relay, and repeats a call until it has met the outage. An open connection may last a moment."""
    relay.state = "cut"
    messages.clear()
    eventually(lambda: runner_call() is None and "Retrying" in messages.text, "the outage to be met")


def test_what_an_outage_held_up_is_done_after_it(bench, relay, messages):
    runner = ClusterRunner(Kubernetes.connect(namespace=bench.namespace))
    jobs = [job_of(bench, name, cpu=5000) for name in ("pruned", "late")]
    pruned, late = (load_experiment(job.file) for job in jobs)
    runner.start(pruned)

    cut(relay, lambda: runner.poll(pruned), messages)
    runner.stop(pruned)
    runner.start(late)
    assert runner.poll(late) is None
    assert [bool(job.on_cluster.get_if_active()) for job in jobs] == [True, False]
    assert messages.text.count("Cannot reach the cluster") == 1

    relay.state = "open"
    assert runner.poll(late) is None
    assert [bool(job.on_cluster.get_if_active()) for job in jobs] == [False, True]


def test_an_outage_without_end_says_how_to_go_on(bench, relay, messages, monkeypatch):
    monkeypatch.setattr(runners, "OUTAGE_SECONDS", 0)
    runner = ClusterRunner(Kubernetes.connect(namespace=bench.namespace))
    trial = load_experiment(job_of(bench, "left", cpu=5000).file)
    runner.start(trial)
    cut(relay, lambda: runner.poll(trial), messages)
    with pytest.raises(Unreachable, match="Run the sweep again"):
        runner.stop(trial)
    runner.close()
    assert f"`podtrain delete left -n {bench.namespace}`" in messages.text
