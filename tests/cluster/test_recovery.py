"""Faults of real pods.

Starting pods is dear and much of a recovery is waiting. So the scenarios run side by side, one of them takes a job
through every fault that it should survive, and the tests read what they saw.

Both kinds of job run the same supervisor. So a PyTorchJob meets only one eviction and one fatal exit, which show that
its manifest restarts and fails pods rightly, unless the `long` tests are selected.
"""

import json
import re
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

from tests.cluster.harness.drill import CHECKPOINT_STEPS, Drill, numbers
from tests.cluster.harness.polling import eventually
from tests.support.processes import on_ranks
from tests.support.shared import unavailable
from tests.support.training import fit, outcome_of
from train_entry.runs.attempts import Attempt
from train_entry.runs.outcome import most_telling

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1500)]

each_kind = pytest.mark.parametrize("kind", ["job", pytest.param("pytorchjob", marks=pytest.mark.long)])


@dataclass(frozen=True)
class Recovery:
    result: object
    """What the fault itself returned."""
    verdict: tuple[str, str | None]
    replaced: list[int]
    """The nodes whose pod is another afterwards."""
    before: Attempt
    after: Attempt


def recovery(drill, before, fault, until):
    pods = drill.job.pods()
    result = fault()
    after = until(before)
    verdict = most_telling(list(drill.run.attempts.outcomes(before.id).values()))
    replaced = [node for node, pod in pods.items() if drill.job.running_pod(node).uid != pod.uid]
    return Recovery(result, (verdict.ending, verdict.reason), sorted(replaced), before, after)


def ordeal(drill):
    """With `max_failures: 1`, so that any fault that is counted ends the job."""
    seen, attempt = {}, drill.joined()

    def suffer(name, fault, until=drill.training):
        nonlocal attempt
        seen[name] = recovery(drill, attempt, fault, until)
        attempt = seen[name].after
        print(time.strftime("%X"), drill.job.name, name, seen[name].verdict)

    def await_checkpoint():
        eventually(lambda: drill.run.checkpoints.newest_step() > attempt.checkpoint_step, "a checkpoint")
        return drill.run.checkpoints.newest_step()

    def evict_in_start_up():
        code = drill.evict(1)
        drill.release()
        return code

    def kill_master():
        drill.await_step(await_checkpoint() + 2)
        step = drill.live_step()
        drill.processes(0)[0].kill()
        return step

    def freeze_and_replace_master():
        await_checkpoint()
        pod, processes = drill.job.running_pod(0), drill.processes(0)
        for process in processes:
            process.suspend()
        drill.disown(pod)
        return pod, processes

    seen["rival"] = rival_of(drill)
    drill.training()
    suffer("worker evicted", lambda: drill.evict(2))
    drill.hold()
    suffer("master evicted", lambda: drill.evict(0), until=drill.joined)
    suffer("evicted in start-up", evict_in_start_up)
    suffer("rank frozen", lambda: next(p for p in drill.processes(1) if "LOCAL_RANK" in p.environ()).suspend())
    suffer("master killed", kill_master)
    if drill.job.on_cluster.reference.kind == "job":  # a PyTorchJob's replacement needs the old pod's name
        suffer("master cut off", freeze_and_replace_master)
        pod, processes = seen["master cut off"].result
        for process in reversed(processes):
            process.resume()
        seen["woken"] = drill.exit_code(pod)
    drill.hurry()
    seen["ending"], seen["last attempt"] = drill.job.ending()["type"], attempt
    return seen


def rival_of(drill):
    """Applies another job with the same output, past the checks of `submit`. Returns its pod once it has ended."""
    bench = drill.bench
    values = numbers(bench.store / f"{drill.job.name}-rival.csv") | {"output": drill.job.output}
    rival = bench.job(f"{drill.job.name}-rival", values, kind="job")
    bench.kubectl("apply", "--filename=-", stdin=bench.podtrain("render", rival.file).finish().stdout).finish()
    rival.ending()
    return rival.pods()[0]


def evict_once(drill):
    seen = recovery(drill, drill.training(), lambda: drill.evict(1), drill.training)
    drill.remove()  # to leave the machine to the other scenarios
    return seen


def kill_each_time(drill):
    """First a worker and then the master, so that the pod that gives up is one that saw neither die."""
    attempt = None
    for node in (1, 0):
        attempt = drill.joined(attempt)
        drill.processes(node)[0].kill()
    return drill.job.ending()


def in_background(scenario, drill):
    """Not in a pool, whose threads would keep pytest from exiting after a failure."""
    seen = Future()

    def run():
        try:
            seen.set_result(scenario(drill))
        except Exception as error:
            seen.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return seen


@pytest.fixture(scope="module")
def values(bench):
    return numbers(bench.store / "numbers.csv")


def selected_tests(request, fixture):
    """Returns the selected tests of this module that use a fixture."""
    return [item for item in request.session.items if item.module is request.module and fixture in item.fixturenames]


@pytest.fixture(scope="module")
def play(bench, request):
    """Starts a scenario on each kind of job that a selected test of the fixture `name` asks for.

    Returns a function from the kind to the drill and what it saw.
    """
    if not bench.settings.host_mounts:
        unavailable("These tests signal the processes of pods, so the cluster must be on this machine.")
    drills = []

    def start(name, scenario, values, **options):
        kinds = sorted({item.callspec.params["kind"] for item in selected_tests(request, name)})
        started = {
            kind: Drill(bench, f"{name}-{kind}".replace("_", "-"), values, kind=kind, **options) for kind in kinds
        }
        drills.extend(started.values())
        seen = {kind: in_background(scenario, drill) for kind, drill in started.items()}
        return lambda kind: (started[kind], seen[kind].result())

    yield start
    for drill in drills:
        drill.remove()


@pytest.fixture(scope="module")
def survivor(play, values):
    return play("survivor", ordeal, values, nodes=3, max_failures=1)


@pytest.fixture(scope="module")
def evicted(play, values):
    return play("evicted", evict_once, values, nodes=2, max_failures=1)


@pytest.fixture(scope="module")
def bad_row(play, bench):
    values = numbers(bench.store / "bad.csv", rows=20, last_line="1,high,3\n")
    return play("bad_row", lambda drill: drill.job.ending(), values, nodes=3)


@pytest.fixture(scope="module")
def crashing(play, values):
    return play("crashing", lambda drill: drill.job.ending(), values, crash="no luck", max_failures=2)


@pytest.fixture(scope="module")
def killed(play, values):
    return play("killed", kill_each_time, values, held=True, nodes=2, max_failures=2)


@pytest.fixture(scope="module", autouse=True)
def side_by_side(request):
    """Starts the scenarios of all the tests that were selected."""
    for name in ("survivor", "evicted", "killed", "crashing", "bad_row", "undisturbed"):
        if selected_tests(request, name):
            request.getfixturevalue(name)


@pytest.fixture(scope="module")
def undisturbed(values, tmp_path_factory):
    output = tmp_path_factory.mktemp("undisturbed")
    on_ranks(3, fit, values, {"name": "undisturbed", "output": str(output)})
    return outcome_of(output)


def status_of(drill):
    return json.loads(drill.bench.podtrain("status", drill.job.output, "--json").finish().stdout)


@pytest.mark.parametrize("kind", ["job", "pytorchjob"])
def test_a_bad_row_fails_the_job_once_and_status_shows_its_line(bad_row, kind):
    drill, ending = bad_row(kind)
    status = status_of(drill)
    assert (ending["type"], status["state"], status["exit_code"], status["attempts"]) == ("Failed", "failed", 2, 1)
    assert "bad.csv:22" in status["reason"] and "high" in status["reason"]
    assert not any(b"Traceback" in file.read() for file in drill.run.logs.files())


@each_kind
def test_a_job_that_crashes_every_time_fails_with_the_reason(crashing, kind):
    drill, ending = crashing(kind)
    status = status_of(drill)
    assert (ending["type"], status["state"], status["attempts"]) == ("Failed", "failed", 2)
    assert re.match("Gave up after 2 attempts.*rank 0 crashed: RuntimeError: no luck", status["reason"])
    assert (drill.job.pods()[0].exit_code, drill.job.pods()[0].detail) == (1, status["reason"])


@each_kind
def test_a_job_whose_container_is_killed_every_time_fails_with_the_reason(killed, kind):
    drill, ending = killed(kind)
    status = status_of(drill)
    assert (ending["type"], status["state"], status["exit_code"]) == ("Failed", "failed", 1)
    assert re.match("Gave up after 2 attempts.*node 0 was killed, possibly out of memory", status["reason"])


@each_kind
@pytest.mark.parametrize(("fault", "node"), [("worker evicted", 2), ("master evicted", 0), ("evicted in start-up", 1)])
def test_an_eviction_stops_in_time_replaces_one_pod_and_is_no_failure(survivor, kind, fault, node):
    seen = survivor(kind)[1][fault]
    assert (seen.result, seen.replaced) == (143, [node])
    assert seen.verdict == ("evicted", f"node {node} was evicted or deleted")
    assert (seen.after.number, seen.after.failures) == (seen.before.number + 1, 0)


@pytest.mark.parametrize("kind", ["pytorchjob"])
def test_a_pytorchjob_goes_on_from_the_step_at_which_a_pod_was_evicted(evicted, kind):
    drill, seen = evicted(kind)
    assert (seen.result, seen.replaced, seen.verdict) == (143, [1], ("evicted", "node 1 was evicted or deleted"))
    assert (seen.after.number, seen.after.failures) == (seen.before.number + 1, 0)
    assert drill.first_step(seen.after) == drill.last_step(seen.before) + 1 > 1


@each_kind
def test_evictions_lose_no_step(survivor, kind):
    drill, seen = survivor(kind)
    worker, master, start_up = seen["worker evicted"], seen["master evicted"], seen["evicted in start-up"]
    assert drill.first_step(worker.after) == drill.last_step(worker.before) + 1 > 1
    assert drill.first_step(start_up.before) is None
    assert drill.first_step(start_up.after) == drill.last_step(master.before) + 1 > drill.first_step(master.before)


@each_kind
def test_a_frozen_rank_is_noticed_and_costs_no_pod_and_no_step(survivor, kind):
    drill, seen = survivor(kind)
    frozen = seen["rank frozen"]
    assert (frozen.verdict, frozen.replaced) == (("crashed", "rank 1 was frozen for 10 s"), [])
    assert drill.first_step(frozen.after) == drill.last_step(frozen.before) + 1


@each_kind
def test_a_killed_pod_costs_only_the_steps_since_the_last_checkpoint(survivor, kind):
    drill, seen = survivor(kind)
    killed = seen["master killed"]
    assert (killed.verdict, killed.replaced) == (("crashed", "node 0 was killed, possibly out of memory"), [0])
    resumed = drill.first_step(killed.after) - 1
    assert resumed == killed.after.checkpoint_step > killed.before.checkpoint_step
    assert killed.result - resumed < 2 * CHECKPOINT_STEPS  # one checkpoint may have been on its way


@each_kind
def test_a_second_job_on_the_output_is_refused_and_writes_nothing(survivor, kind):
    drill, seen = survivor(kind)
    assert seen["rival"].exit_code == 2
    assert f"is being written by the job {drill.job.on_cluster.reference}" in seen["rival"].detail
    assert seen["worker evicted"].after.number == 2


@pytest.mark.parametrize("kind", ["job"])
def test_a_replaced_master_that_wakes_up_leaves_without_disturbing_the_job(survivor, kind):
    drill, seen = survivor(kind)
    assert (seen["master cut off"].replaced, seen["woken"]) == ([0], 143)
    assert drill.run.attempts.newest().id == seen["master cut off"].after.id


@each_kind
def test_after_all_that_the_run_equals_an_undisturbed_one(survivor, undisturbed, kind):
    drill, seen = survivor(kind)
    assert seen["ending"] in ("Complete", "Succeeded")
    assert drill.run.attempts.newest().id == seen["last attempt"].id
    assert outcome_of(drill.job.output) == undisturbed
