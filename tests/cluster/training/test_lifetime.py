"""Deadlines, limits, frozen pods, broken GPUs and alerts, in real pods. The scenarios run side by side."""

import contextlib
import functools
import json

import pytest

from launcher.actions.jobs import control
from launcher.manifests.resources import JOB
from tests.cluster.harness.drill import Drill
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.prometheus import prometheus_of_the_chart
from tests.cluster.harness.side_by_side import side_by_side
from tests.cluster.harness.verbs import locator
from tests.support.shared import unavailable

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1800)]

long = pytest.mark.long
ALERTS = {"belowMinimumSeconds": 5, "lowGoodput": 0.4, "lowGoodputSeconds": 20}
NEW_ALERTS = 'ALERTS{alertstate="firing", run="watched", alertname=~"Podtrain(RunFailed|BelowMinimum|LowGoodput)"}'


@pytest.fixture(scope="module")
def watcher(bench, tmp_path_factory):
    if not bench.settings.host_mounts or bench.settings.prometheus:
        unavailable("These tests signal the processes of pods, and need a Prometheus of their own.")
    monitoring, folder = (
        {"operator": False, "scrapeSeconds": 1, "alerts": ALERTS},
        tmp_path_factory.mktemp("prometheus"),
    )
    with prometheus_of_the_chart(monitoring, bench.namespace, bench.settings.kubeconfig, folder) as prometheus:
        yield prometheus


@pytest.fixture(scope="module")
def seen(bench, watcher, request):
    """Starts the scenarios of the selected tests, and returns a function that waits for what one saw.

    Those of the `long` tests follow the others, since two cores cannot start all their pods in time.
    """
    items = [item for item in request.session.items if item.module is request.module]

    @functools.cache
    def wave(is_long):
        scenarios = [
            item.callspec.params["scenario"] for item in items if bool(item.get_closest_marker("long")) == is_long
        ]
        results = side_by_side({scenario: functools.partial(scenario, bench, watcher) for scenario in scenarios})
        for scenario in scenarios:
            with contextlib.suppress(Exception):  # which its own test reports
                results(scenario)
        return dict.fromkeys(scenarios, results)

    return lambda scenario: (wave(False).get(scenario) or wave(True)[scenario])(scenario)


def first_steps(drill, after=0):
    return eventually(
        lambda: (status := drill.run.status()).state == "running" and status.step > after and status, "steps", 300, 1
    )


def frozen_and_then_out_of_time(bench, watcher):
    probe = {"initialDelaySeconds": 20, "periodSeconds": 2, "timeoutSeconds": 2, "terminationGracePeriodSeconds": 1}
    container = {"name": "pytorch", "livenessProbe": probe}
    drill = Drill(bench, "deadline", kind="job", deadline_seconds=180, ttl_seconds=0, container=container)
    first_steps(drill)
    frozen = drill.job.running_pod(0)
    started = json.loads((drill.job.output / "clock.json").read())["started"]
    for process in drill.processes(0):
        process.suspend()
    drill.job.running_pod(0, replacing=frozen)
    eventually(lambda: bench.cluster.get(JOB, drill.job.name) is None, "the job to end and be removed", 300, 1)
    ended, saved = drill.run.status(), drill.run.checkpoints.newest_step()
    control.resume(locator(bench), drill.job.output.url, nodes=None)
    resumed = first_steps(drill, after=ended.step)
    drill.remove()
    return ended, saved, ended.updated - started, resumed


def out_of_time_together(bench, watcher):
    drill = Drill(bench, "together", kind="pytorchjob", nodes=2, min_nodes=1, deadline_seconds=150)
    drill.job.ending()
    return drill.run.status(), drill.run.checkpoints.newest_step(), drill.run.history()[-1]["step"]


def until_it_gives_up(drill):
    drill.job.ending()
    return drill.run.status(), drill.job.on_cluster.pods()


def broken_gpu(bench, watcher):
    return until_it_gives_up(Drill(bench, "gpu", ["gpu-error-node-0"], kind="job", max_failures=2))


def broken_gpu_of_one_node(bench, watcher):
    drill = Drill(bench, "gpus", ["gpu-error-node-1"], kind="job", nodes=2, max_failures=3)
    pod = drill.job.running_pod(1)
    drill.group(lambda group: group.has_trained, "a first step")
    code = drill.exit_code(pod)
    (drill.orders / "gpu-error-node-1").remove()
    group = drill.training(0, 1)
    drill.remove()
    return code, group


def full_disk(bench, watcher):
    return until_it_gives_up(Drill(bench, "disk", ["fill-disk", "hold"], kind="job", disk="20Mi", max_failures=1))


def pod_deadline(bench, watcher):
    spec = {"activeDeadlineSeconds": 90}
    return until_it_gives_up(Drill(bench, "pod-deadline", ["hold"], kind="job", spec=spec, max_failures=1))


def watched(bench, watcher):
    drill = Drill(bench, "watched", kind="pytorchjob", nodes=3, min_nodes=2)
    drill.await_proof(leader := drill.training(0, 1, 2).leader.node)
    drill.evict(leader)
    drill.training(0, 1, 2)
    eventually(lambda: watcher.query('podtrain_nodes{run="watched"} == 3'), "a scrape")
    through_the_eviction = watcher.history(NEW_ALERTS)

    drill.make_room(False)
    for node in (0, 1):
        drill.evict(node)
    eventually(lambda: len(watcher.query(NEW_ALERTS)) == 2, "two alerts", 400, 1)
    while_short = watcher.query(NEW_ALERTS)
    for node in (0, 1):
        (drill.orders / f"refuse-node-{node}").write("")
    drill.make_room(True)
    drill.job.ending()
    failed = eventually(lambda: watcher.query('ALERTS{alertname="PodtrainRunFailed", run="watched"}'), "an alert")
    return through_the_eviction, while_short, failed, drill.run.status().owner


@pytest.mark.parametrize("scenario", [frozen_and_then_out_of_time])
def test_a_frozen_pod_is_replaced_and_the_deadline_outlasts_it_and_ends_the_job_at_a_checkpoint(seen, scenario):
    ended, saved, seconds, resumed = seen(scenario)
    assert (ended.state, ended.attempts, ended.step) == ("failed", 2, saved) and saved > 0
    assert "cluster.deadline_seconds" in ended.reason and "podtrain resume" in ended.reason
    assert seconds >= 180 and resumed.attempts == 3


@long
@pytest.mark.parametrize("scenario", [out_of_time_together])
def test_several_pods_meet_the_deadline_with_every_step_stored(seen, scenario):
    status, saved, last_step = seen(scenario)
    assert status.state == "failed" and "cluster.deadline_seconds" in status.reason and saved == last_step > 0


@pytest.mark.parametrize(
    ("scenario", "cause", "pods"),
    [
        (full_disk, "Raise cluster.disk", 2),
        pytest.param(pod_deadline, "activeDeadlineSeconds of 90", 2, marks=long),
        pytest.param(broken_gpu, "uncorrectable ECC error", 3, marks=long),
    ],
)
def test_the_pod_is_replaced_and_that_counts_as_a_failure_with_its_cause(seen, scenario, cause, pods):
    status, all_pods = seen(scenario)
    assert (
        (status.state, len(all_pods)) == ("failed", pods)
        and status.reason.startswith("Gave up")
        and cause in status.reason
    )


@long
@pytest.mark.parametrize("scenario", [broken_gpu_of_one_node])
def test_of_several_pods_only_the_one_with_the_broken_gpu_is_replaced(seen, scenario):
    code, group = seen(scenario)
    assert (code, {member.node: member.serial for member in group.members}) == (143, {0: 1, 1: 2})


@pytest.mark.parametrize("scenario", [watched])
def test_the_alerts_fire_from_real_faults_with_the_owner_and_not_from_an_eviction(seen, scenario):
    through_the_eviction, while_short, failed, owner = seen(scenario)
    assert through_the_eviction == []
    assert {alert["metric"]["alertname"] for alert in while_short} == {"PodtrainBelowMinimum", "PodtrainLowGoodput"}
    assert {alert["metric"]["owner"] for alert in (*while_short, *failed)} == {owner}
