"""A sharded job and its lost pods. These pods are processes on one machine; tests/cluster has real ones."""

import signal

import pytest

from tests.promises.test_membership import assert_ends_as_if_undisturbed, evict, kill, lose
from tests.support.jobs.local_job import LocalJob
from tests.support.processes import eventually

pytestmark = pytest.mark.long


def sharded(shard, **checkpoint):
    """A sharded step has many collectives, which are slow when the processes outnumber the cores."""
    train = {"shard": shard, "max_steps": 250, "micro_batches": 4}
    return {"train": train, "checkpoint": {"every_steps": 1000} | checkpoint}


def test_with_a_copy_in_each_pod_the_job_loses_no_step_and_a_newcomer_gets_its_pieces_from_a_peer(tmp_path):
    with LocalJob(tmp_path, 2, sharded("node"), procs_per_node=2, min_nodes=1) as job:
        job.start()
        first = job.training()
        job.order("cut-off-update")
        eventually(lambda: job.group() != first)
        assert job.training().members == first.members

        eventually(lambda: job.run.groups.node_record(first.leader.node).passed_probation)
        before, step = job.group(), job.step()
        kill(job.pods[before.leader.node])
        after = job.training(1 - before.leader.node)
        assert after.position // 2 >= step - 1 and set(after.members) < set(before.members)
        job.start(before.leader.node)
        assert job.training().position // 2 >= step and job.run.checkpoints.newest_step() == 0
        assert_ends_as_if_undisturbed(job)


def test_a_pod_that_is_left_alone_stores_all_the_pieces_of_its_copy(tmp_path):
    with LocalJob(tmp_path, 2, sharded("node"), procs_per_node=2) as job:
        job.start()
        leader = job.training().leader.node
        kill(job.pods[leader])
        eventually(lambda: job.run.checkpoints.newest_step() >= job.step() - 1 > 0)
        evict(job.pods[1 - leader])
        assert job.pods[1 - leader].exit_code() == 143
        job.start()
        assert_ends_as_if_undisturbed(job)


def test_a_checkpoint_that_only_one_process_of_the_pod_came_to_is_dropped(tmp_path):
    with LocalJob(tmp_path, 2, sharded("node", every_steps=1), procs_per_node=2, min_nodes=1) as job:
        pod = job.start(0)
        job.training(0)
        job.order("cut-off-update")
        eventually(lambda: "is dropped, since a process was lost" in pod.log)
        step = job.step()
        eventually(lambda: job.run.checkpoints.newest_step() > step)


def test_a_frozen_pod_is_left_behind(tmp_path):
    with LocalJob(tmp_path, 2, sharded("node"), procs_per_node=2, min_nodes=1) as job:
        job.start()
        lose(job, job.training().leader.node, lambda pod: pod.send_to_all(signal.SIGSTOP))
        kill(job.pods[1 - job.group().leader.node])
        assert_ends_as_if_undisturbed(job)


def test_with_one_copy_an_eviction_loses_nothing_and_a_kill_goes_back_to_the_checkpoint_warm(tmp_path):
    with LocalJob(tmp_path, 3, sharded("all"), min_nodes=1) as job:
        job.start()
        first = job.training()
        evict(job.pods[first.leader.node])
        assert job.pods[first.leader.node].exit_code() == 143
        second = job.training(*(member.node for member in first.members[1:]))
        stored = job.run.checkpoints.newest_step()
        eventually(lambda: job.step() > stored + 12)
        assert job.printed_steps() == list(range(1, len(job.printed_steps()) + 1)) and stored > 0

        leader, survivor = second.members
        kill(job.pods[leader.node])
        eventually(lambda: stored + 1 in job.pods[survivor.node].steps())
        assert job.group().members == (survivor,) and survivor in first.members
        job.start(leader.node)
        job.training(leader.node, survivor.node)
        assert_ends_as_if_undisturbed(job)


def test_a_job_of_fixed_size_with_one_copy_stores_its_step_when_all_are_evicted(tmp_path):
    with LocalJob(tmp_path, 2, sharded("all")) as job:
        job.start()
        job.training()
        for pod in job.pods.values():
            evict(pod)
        assert [pod.exit_code() for pod in job.pods.values()] == [143, 143]
        assert (job.run.status().state, job.run.checkpoints.newest_step()) == ("stopped", job.step())
        job.start()
        assert_ends_as_if_undisturbed(job)
