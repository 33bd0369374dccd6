"""A job trains on through lost pods. These pods are processes on one machine; tests/cluster has real ones."""

import json
import re
import signal
import time

import pytest

from tests.support.jobs.local_job import LocalJob
from tests.support.processes import eventually, podtrain
from tests.support.training import outcome_of
from train_entry.pod_contract import VERSION

long = pytest.mark.long


def assert_ends_as_if_undisturbed(job):
    assert set(job.finish()) == {0}
    assert outcome_of(job.run.root) == job.undisturbed()


def assert_prints_no_step_twice(job, last):
    """Steps may be missing between two leaders, since a killed pod takes the lines that it had yet to relay."""
    printed = job.printed_steps()
    assert printed == sorted(set(printed)) and (printed[0], printed[-1]) == (1, last)
    for steps in filter(None, (pod.steps() for pod in job.started)):
        assert steps == list(range(steps[0], steps[-1] + 1))


def lose(job, node, fault):
    """Returns the group that trains on, after checking that it lost no step and restarted no process."""
    before, step = job.group(), job.step()
    fault(job.pods[node])
    after = job.training(*(member.node for member in before.members if member.node != node))
    assert after.position // 2 >= step - 1 and after.failures == 0
    assert set(after.members) < set(before.members)
    return after


def kill(pod):
    pod.kill()


def evict(pod):
    pod.process.terminate()


def test_the_leader_is_killed_in_a_validation_and_the_job_ends_without_it(tmp_path):
    with LocalJob(tmp_path, 2, {"train": {"max_steps": 200}}, min_nodes=1, max_failures=1) as job:
        job.start()
        leader = job.training().leader.node
        assert job.spring("validation") == leader
        lose(job, leader, kill)
        status = job.status_saying(f"1 of 2 nodes train: node {leader} gives no sign of life")
        assert (status.state, status.nodes) == ("running", 1)
        eventually(lambda: 'podtrain_lost_seconds_total{cause="recovery"' in job.pods[1 - leader].metrics())
        assert_ends_as_if_undisturbed(job)
        assert_prints_no_step_twice(job, last=200)

        status = json.loads(podtrain("status", job.run.root, "--json").stdout)
        assert status["nodes"] == 0 and 0 < status["goodput"] < 1 and status["lost_seconds"]["absent_nodes"] > 0
        other = job.start(leader, PODTRAIN_VERSION="0.0.1", PODTRAIN_EXPERIMENT="in another form")
        assert other.exit_code() == 2 and re.search(rf"podtrain {VERSION}.*podtrain 0\.0\.1.*cluster\.image", other.log)
        late = job.start(leader)
        assert late.exit_code() == 0 and late.log == "The run had finished already.\n"


@long
@pytest.mark.parametrize("task", ["causal_lm", "causal_lm_with_lora", "seq2seq"])
def test_a_language_model_trains_on_without_its_leader_and_a_newcomer_gets_its_state(make, tmp_path, task):
    values = {key: value for key, value in make(task).items() if key in ("task", "model", "data")}
    values |= {"train": {"max_steps": 300, "batch_size": 8, "micro_batches": 6}, "checkpoint": {"every_steps": 1000}}
    with LocalJob(tmp_path / "job", 3, values, min_nodes=2) as job:
        job.start()
        first = job.training().leader.node
        second, last = (member.node for member in lose(job, first, kill).members)
        kill(job.pods[second])
        step = job.step()
        job.start(first)
        assert job.training(first, last).position // 2 >= step - 1
        assert_ends_as_if_undisturbed(job)
        assert_prints_no_step_twice(job, last=300)


@long
def test_the_leader_is_killed_in_each_upload_and_a_source_while_it_sends(tmp_path):
    values = {"logging": {"tensorboard": True}, "train": {"max_steps": 1000}}
    with LocalJob(tmp_path, 3, values, min_nodes=2) as job:
        job.start()
        job.training()
        lose(job, node := job.spring("model"), kill)

        job.order("trap-source")
        job.start(node)
        job.pods[source := job.sprung()].kill()
        job.training(*({0, 1, 2} - {source}))
        job.start(source)
        job.training()
        lose(job, job.spring("checkpoint"), kill)
        assert_ends_as_if_undisturbed(job)
        assert_prints_no_step_twice(job, last=1000)

    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    events = EventAccumulator(job.run.tensorboard.url, {"scalars": 0}).Reload()
    assert [event.step for event in events.Scalars("train/loss")] == list(range(1, 1001))


@long
def test_a_best_model_that_is_never_beaten_survives_the_leader_that_was_storing_it(tmp_path):
    values = {
        "validation": {"metric": "age", "mode": "min"},
        "train": {"max_steps": 200},
        "checkpoint": {"every_steps": 1000},
    }
    with LocalJob(tmp_path, 2, values, min_nodes=1) as job:
        job.order("trap-model")
        job.start()
        leader = job.sprung()
        job.training()
        lose(job, leader, kill)
        assert_ends_as_if_undisturbed(job)
        assert job.run.models.current().step == 10


@long
def test_a_lost_process_takes_its_pod_and_no_other(tmp_path):
    with LocalJob(tmp_path, 2, procs_per_node=2, min_nodes=1, max_failures=1) as job:
        job.start()
        first = job.training()
        eventually(lambda: job.run.groups.node_record(first.leader.node).passed_probation)
        lose(job, first.leader.node, lambda pod: pod.workers()[1].kill())
        assert first.members[1] in job.training().members
        assert_ends_as_if_undisturbed(job)


@long
def test_a_job_of_fixed_size_waits_warm_and_stores_its_work_when_all_are_evicted(tmp_path):
    with LocalJob(tmp_path, 2, {"checkpoint": {"every_steps": 1000}}, max_failures=1) as job:
        job.start()
        first = job.training()
        leader, survivor = first.members
        job.pods[leader.node].kill()
        job.status_saying("waiting for 2 of 2 nodes")
        eventually(lambda: job.run.checkpoints.newest_step() >= job.step() - 1 > 0)
        job.start(leader.node)
        assert survivor in job.training().members

        for pod in job.pods.values():
            evict(pod)
        assert [pod.exit_code() for pod in job.pods.values()] == [143, 143]
        assert (job.run.status().state, job.run.checkpoints.newest_step()) == ("stopped", job.step())
        job.start()
        assert job.training().failures == 0
        assert_ends_as_if_undisturbed(job)


@long
def test_a_job_that_waits_too_long_ends_and_says_how_to_go_on(tmp_path):
    with LocalJob(tmp_path, 2, {"checkpoint": {"every_steps": 1000}}, max_wait_seconds=3) as job:
        job.start()
        job.training()
        evict(job.pods[0])
        assert (job.pods[0].exit_code(), job.pods[1].exit_code()) == (143, 1)
        status = job.run.status()
        assert status.state == "failed" and re.search("max_wait_seconds.*podtrain resume.*node 0", status.reason)
        assert job.run.checkpoints.newest_step() == job.step()


@long
def test_a_node_that_keeps_dying_or_cannot_load_is_kept_out_while_the_others_finish(tmp_path):
    with LocalJob(tmp_path, 3, {"train": {"max_steps": 1000}}, min_nodes=1, max_failures=2) as job:
        job.order("crash-node-1")
        job.order("refuse-node-2")
        job.start(0)
        job.training(0)
        job.start(1, 2)
        job.status_saying("node 2 is kept out (node 2 has no such device)")
        status = job.status_saying("node 1 is kept out (It died 2 times in a row soon after its start")
        assert status.state == "running" and "RuntimeError: no luck" in status.reason
        assert [job.pods[node].workers() for node in (1, 2)] == [[], []]
        assert job.finish() == [0, 0, 0]
        assert outcome_of(job.run.root) == job.undisturbed()


@long
def test_a_newcomer_that_breaks_every_group_is_kept_out_and_does_not_fail_the_run(tmp_path):
    with LocalJob(tmp_path, 2, min_nodes=1) as job:
        job.order("deaf-node-1")
        job.start(0)
        first = job.training(0)
        job.start(1)
        assert "no route to the others" in job.status_saying("node 1 is kept out").reason
        assert job.training(0).members == first.members
        assert_ends_as_if_undisturbed(job)


@long
def test_an_error_that_follows_the_batch_fails_the_run_and_keeps_the_steps_before_it(tmp_path):
    with LocalJob(tmp_path, 2, {"checkpoint": {"every_steps": 1000}}, min_nodes=1, max_failures=2) as job:
        job.order("crash-step-60")
        job.start()
        assert [pod.exit_code(300) for pod in job.pods.values()] == [1, 1]
        status = job.run.status()
        assert status.state == "failed" and re.match("Gave up.*RuntimeError: no luck", status.reason)
        assert job.run.checkpoints.newest_step() == 59


@long
def test_a_rank_that_hangs_is_found_and_only_its_pod_starts_again(tmp_path):
    with LocalJob(tmp_path, 2, min_nodes=1, stall_seconds=15) as job:
        job.start()
        follower = job.training().members[1].node
        assert "no progress for 15 s" in lose(job, follower, lambda _: job.order(f"hang-node-{follower}")).reason


@long
def test_a_step_and_a_validation_of_a_minute_eject_nobody(tmp_path):
    with LocalJob(tmp_path, 2, min_nodes=1) as job:
        job.start()
        group, step, started = job.training(), job.step(), time.monotonic()
        job.order("dawdle", "60")
        eventually(lambda: job.step() > step + 15, 300)
        assert time.monotonic() - started > 120 and job.group() == group


@long
def test_no_stranger_joins_and_a_replaced_pod_that_wakes_up_leaves(tmp_path):
    with LocalJob(tmp_path, 2, {"train": {"max_steps": 2000}}, min_nodes=1) as job:
        job.start(0)
        group = job.training(0)
        rival = job.start(1, PODTRAIN_JOB_NAME="rival")
        assert rival.exit_code() == 2 and "is being written by the job" in rival.log

        namesake = job.start(1, PODTRAIN_JOB_UID="deleted")
        upgraded = job.start(1, prelude="c.VERSION = '9.9.9'")
        job.status_saying("node 1 is out (its podtrain version, experiment or data differ")
        eventually(lambda: all(pod.workers() for pod in (namesake, upgraded)))
        eventually(lambda: all(sum(pod.workers()[0].cpu_percent(1) for _ in "ab") < 40 for pod in (namesake, upgraded)))
        assert job.group() == group
        namesake.kill()
        upgraded.kill()

        old = job.start(1)
        job.training()
        lose(job, 1, lambda pod: pod.send_to_all(signal.SIGSTOP))
        job.start(1)
        group = job.training()
        old.send_to_all(signal.SIGCONT)
        assert old.exit_code() == 143 and job.group() == group
