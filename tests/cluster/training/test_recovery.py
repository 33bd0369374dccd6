"""Faults of real pods.

Starting pods is dear and much of a recovery is waiting. So the scenarios run side by side, one of them takes an elastic
job through every fault that it should survive, and the tests read what they saw.

Every kind of job runs the same supervisor. So a PyTorchJob meets only one eviction and one fatal exit, which show that
its manifest restarts and fails pods rightly, unless the `long` tests are selected.
"""

import contextlib
import functools
import json
import re
import time
import urllib.parse
from dataclasses import dataclass

import pytest

from launcher import submit
from tests.cluster.harness.drill import Drill, numbers
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.side_by_side import side_by_side
from tests.support.shared import unavailable
from tests.support.tasks.drill_task import drill_experiment
from tests.support.training import fit, outcome_of
from train_entry.runs.groups import Group

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(2400)]

each_kind = pytest.mark.parametrize("kind", ["job", pytest.param("pytorchjob", marks=pytest.mark.long)])
NODES = (0, 1, 2)


@dataclass(frozen=True)
class Loss:
    """What became of a job that lost a node."""

    before: Group
    after: Group
    step: int
    """A step that was done before the fault."""
    result: object
    """What the fault itself gave."""

    def check(self):
        assert self.after.position // 2 >= self.step - 1 > 0, "a step was lost"
        assert set(self.after.members) < set(self.before.members), "a surviving process was restarted"
        assert self.after.failures == 0


def lose(drill, node, fault, nodes=NODES):
    """Applies a fault, which is a context manager, and lifts it once the other nodes train on.

    `node` may be None, for the one that leads.
    """
    before = drill.training(*nodes)
    node = before.leader.node if node is None else node
    drill.await_proof(node)
    step, started = drill.live_step(before), time.monotonic()
    with fault(drill, node) as result:
        after = drill.training(*(set(nodes) - {node}))
        print(
            f"{drill.job.name}: {fault.__name__} of node {node}, two steps later at {time.monotonic() - started:.1f} s"
        )
    return Loss(before, after, step, result)


@contextlib.contextmanager
def eviction(drill, node):
    yield drill.evict(node)


@contextlib.contextmanager
def sigkill(drill, node):
    yield drill.processes(node)[0].kill()


@contextlib.contextmanager
def freeze(drill, node):
    processes = drill.processes(node)
    for process in processes:
        process.suspend()
    yield
    for process in reversed(processes):
        process.resume()


@contextlib.contextmanager
def split(drill, node):
    """The pod still reaches the store."""
    peers = ", ".join(member.host for member in drill.run.groups.newest().members if member.node != node)
    with drill.firewall([node], f"ip saddr {{ {peers} }} drop", f"ip daddr {{ {peers} }} drop"):
        yield


@contextlib.contextmanager
def sigkill_in_an_outage(drill, node):
    port = urllib.parse.urlsplit(drill.bench.settings.pod_endpoint).port
    others, group = sorted(set(NODES) - {node}), drill.run.groups.newest()
    with drill.firewall(others, f"tcp dport {port} reject with tcp reset"):
        time.sleep(2)
        drill.processes(node)[0].kill()
        time.sleep(8)
        has_regrouped = drill.run.groups.newest() != group
    yield has_regrouped


def ordeal(drill):
    """With `max_failures: 1`, so that any fault that is counted ends the job or keeps a node out."""
    drill.training(*NODES)
    seen = {"rival": rival_of(drill)}
    seen["node 0 killed"] = lose(drill, 0, sigkill)
    seen["evicted"] = lose(drill, 2, eviction)
    seen["frozen"] = lose(drill, None, freeze)
    seen["split"] = lose(drill, None, split)
    seen["killed in an outage"] = lose(drill, 1, sigkill_in_an_outage)

    before = drill.training(*NODES)
    drill.await_proof(1)
    drill.make_room(False)
    seen["node 0 evicted"] = lose(drill, 0, eviction)
    step = drill.live_step(seen["node 0 evicted"].after)
    drill.processes(2)[0].kill()
    drill.group(lambda group: not group.trains and group.leader.node == 1, "node 1 to wait")
    eventually(lambda: drill.run.checkpoints.newest_step() >= step - 1, "a checkpoint of the last step")
    seen["waiting"] = eventually(lambda: (status := status_of(drill))["state"] == "pending" and status, "pending")
    drill.make_room(True)
    seen["two at once"] = before, step, drill.training(*NODES)

    drill.make_room(False)
    seen["unplaceable"] = lose(drill, 0, eviction)
    seen["short"] = eventually(
        lambda: "no node can take it" in ((status := status_of(drill))["reason"] or "") and status, "a pending pod", 200
    )
    seen["listed"] = listed_state(drill)
    drill.hurry()
    seen["ending"] = drill.job.ending()["type"]
    return seen


def listed_state(drill):
    rows = json.loads(drill.bench.podtrain("list", "--json", "-n", drill.bench.namespace).finish().stdout)
    return next(row["state"] for row in rows if row["name"] == drill.job.name)


def with_two_processes_in_a_pod(drill):
    losses = [lose(drill, None, sigkill), lose(drill, None, eviction)]
    drill.hurry()
    drill.job.ending()
    return losses


def rival_of(drill):
    """Applies another job with the same output, past the checks of `submit`. Returns its pod once it has ended."""
    bench = drill.bench
    values = numbers(bench.store / f"{drill.job.name}-rival.csv") | {"output": drill.job.output}
    rival = bench.job(f"{drill.job.name}-rival", values, kind="job")
    bench.kubectl("apply", "--filename=-", stdin=bench.podtrain("render", rival.file).finish().stdout).finish()
    rival.ending()
    return rival.pods()[0]


def evict_once(drill):
    before = drill.training(0, 1)
    step, code = drill.live_step(before), drill.evict(0)
    drill.group(lambda group: not group.trains and group.has_trained, "node 1 to wait")
    seen = before, step, code, drill.training(0, 1)
    drill.remove()  # to leave the machine to the other scenarios
    return seen


def kill_each_time(drill):
    for serial in (1, 2):
        eventually(
            lambda serial=serial: (record := drill.run.groups.node_record(1)) and record.member.serial == serial,
            "node 1",
        )
        drill.processes(1)[0].kill()
    return drill.job.ending()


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

    def start(name, scenario, **options):
        kinds = sorted({item.callspec.params["kind"] for item in selected_tests(request, name)})
        started = {kind: Drill(bench, f"{name}-{kind}".replace("_", "-"), kind=kind, **options) for kind in kinds}
        drills.extend(started.values())
        seen = side_by_side({kind: functools.partial(scenario, drill) for kind, drill in started.items()})
        return lambda kind: (started[kind], seen(kind))

    yield start
    for drill in drills:
        drill.remove()


@pytest.fixture(scope="module")
def survivor(play):
    return play("survivor", ordeal, nodes=3, min_nodes=2, max_failures=1)


@pytest.fixture(scope="module")
def pairs(play):
    return play("pairs", with_two_processes_in_a_pod, nodes=3, min_nodes=2, procs_per_node=2, max_failures=1)


@pytest.fixture(scope="module")
def evicted(play):
    return play("evicted", evict_once, nodes=2, max_failures=1)


@pytest.fixture(scope="module")
def crashing(play):
    return play("crashing", lambda drill: drill.job.ending(), orders=["crash-node-0"], max_failures=2)


@pytest.fixture(scope="module")
def killed(play):
    return play("killed", kill_each_time, orders=["hold"], nodes=2, max_failures=2)


@pytest.fixture(scope="module")
def bad_row(bench):
    values = numbers(bench.store / "bad.csv", rows=20, last_line="1,high,3\n")
    jobs = {kind: bench.job(f"bad-row-{kind}", values, kind=kind, nodes=2) for kind in ("job", "pytorchjob")}
    for job in jobs.values():
        submit(job.file)
    return jobs


@pytest.fixture(scope="module", autouse=True)
def all_scenarios(request):
    """Starts the scenarios of all the tests that were selected."""
    for name in ("survivor", "pairs", "evicted", "killed", "crashing", "bad_row"):
        if selected_tests(request, name):
            request.getfixturevalue(name)


@pytest.fixture(scope="module")
def undisturbed(bench, tmp_path_factory):
    """The run of one process, with no fault."""
    output = tmp_path_factory.mktemp("undisturbed")
    values = drill_experiment(1000) | {"cluster": {"code": str(bench.folder / "drill")}}
    fit(values, {"name": "undisturbed", "output": str(output)})
    return outcome_of(output)


def status_of(drill):
    job = getattr(drill, "job", drill)
    return json.loads(job.bench.podtrain("status", job.output, "--json").finish().stdout)


@pytest.mark.parametrize("kind", ["job", "pytorchjob"])
def test_a_bad_row_fails_the_job_once_and_status_shows_its_line(bad_row, kind):
    job = bad_row[kind]
    ending, status = job.ending(), status_of(job)
    assert (ending["type"], status["state"], status["exit_code"], status["attempts"]) == ("Failed", "failed", 2, 1)
    assert "bad.csv:22" in status["reason"] and "high" in status["reason"]
    assert not any(b"Traceback" in file.read() for file in job.run.logs.files())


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
    assert re.match("Gave up.*died 2 times in a row.*node 1 was killed, possibly out of memory", status["reason"])


@pytest.mark.parametrize("kind", ["pytorchjob"])
def test_a_job_of_fixed_size_waits_warm_for_its_evicted_master(evicted, kind):
    _, (before, step, code, after) = evicted(kind)
    assert (code, after.failures) == (143, 0) and after.position // 2 >= step
    assert [member.node for member in set(before.members) & set(after.members)] == [1]


@each_kind
def test_after_all_its_faults_the_run_has_the_bits_of_one_process(undisturbed, survivor, kind):
    drill, _ = survivor(kind)
    assert outcome_of(drill.job.output) == undisturbed
    assert {row["processes"] for row in drill.run.history() if row["split"] == "train"} == {2, 3}
    assert drill.run.status().lost_seconds["redone"] < 2


@each_kind
@pytest.mark.parametrize(
    "fault", ["node 0 killed", "evicted", "frozen", "split", "killed in an outage", "node 0 evicted", "unplaceable"]
)
def test_the_others_train_on_with_no_step_lost_no_restart_and_no_failure(survivor, kind, fault):
    survivor(kind)[1][fault].check()


@each_kind
def test_an_evicted_pod_ends_in_time(survivor, kind):
    assert [survivor(kind)[1][fault].result for fault in ("evicted", "node 0 evicted")] == [143, 143]


@each_kind
def test_a_pod_that_was_frozen_or_cut_off_comes_back_with_the_same_processes(survivor, kind):
    seen = survivor(kind)[1]
    assert set(seen["frozen"].before.members) == set(seen["killed in an outage"].before.members)


@each_kind
def test_no_group_forms_without_the_fence_of_the_store(survivor, kind):
    assert survivor(kind)[1]["killed in an outage"].result is False


@each_kind
def test_two_losses_at_once_leave_one_pod_waiting_warm(survivor, kind):
    seen = survivor(kind)[1]
    before, step, after = seen["two at once"]
    assert [member.node for member in set(before.members) & set(after.members)] == [1]
    assert after.position // 2 >= step - 1 and after.failures == 0
    assert (seen["waiting"]["state"], seen["waiting"]["nodes"]) == ("pending", 0)


@each_kind
def test_a_job_runs_and_ends_rightly_with_a_pod_that_cannot_be_placed(survivor, kind):
    drill, seen = survivor(kind)
    assert (seen["short"]["state"], seen["short"]["nodes"], seen["listed"]) == ("running", 2, "running")
    assert seen["short"]["reason"].startswith("2 of 3 nodes train: node 0")
    assert seen["ending"] in ("Complete", "Succeeded")
    assert (status_of(drill)["state"], listed_state(drill)) == ("succeeded", "succeeded")
    drill.bench.podtrain("wait", drill.job.name, "-n", drill.bench.namespace).finish()


@each_kind
def test_logs_have_every_leaders_steps(survivor, kind):
    drill, _ = survivor(kind)
    lines = re.findall(
        r"^\[(\d)\] step (\d+)/",
        drill.bench.podtrain("logs", drill.job.name, "-n", drill.bench.namespace).finish().stdout,
        re.MULTILINE,
    )
    steps = [step for _, step in lines]
    assert len({node for node, _ in lines}) > 1 and "1000" in steps
    assert len(steps) - len(set(steps)) < 8, "a pod's stored log is shown beside its own"


@each_kind
def test_a_second_job_on_the_output_is_refused(survivor, kind):
    drill, seen = survivor(kind)
    assert seen["rival"].exit_code == 2
    assert f"is being written by the job {drill.job.on_cluster.reference}" in seen["rival"].detail


@pytest.mark.long
@pytest.mark.parametrize("kind", ["job"])
def test_pods_of_two_processes_recover_in_the_same_way(pairs, undisturbed, kind):
    drill, losses = pairs(kind)
    for loss in losses:
        loss.check()
    assert outcome_of(drill.job.output) == undisturbed
