"""Sharded jobs in real pods."""

import re
from pathlib import Path

import pytest
import torch
import transformers

from launcher.manifests.pod import quantity_bytes
from tests.cluster.harness.drill import Drill
from tests.cluster.harness.polling import eventually
from tests.cluster.training.test_recovery import lose, sigkill
from tests.support.cases import causal_lm
from tests.support.shared import unavailable
from tests.support.training import outcome_of, train

pytestmark = [pytest.mark.cluster, pytest.mark.timeout(1200)]


def test_a_model_that_two_pods_share_trains_through_an_eviction_and_transformers_loads_it(bench):
    values = causal_lm(bench.folder, None, 3) | {
        "train": {"max_steps": 100, "batch_size": 4, "micro_batches": 2, "exact": True},
        "validation": {"every_steps": 100},
        "logging": {"every_steps": 1},
    }
    job = bench.job("shared", values | {"train": values["train"] | {"shard": "all"}}, kind="job", nodes=2)
    job.submit().finish(0)
    pods = [job.running_pod(node) for node in (0, 1)]
    eventually(lambda: any("\nstep 2/" in job.log(pod) for pod in pods), "a step", 300, pause=0.2)
    follower = job.run.groups.newest().members[1].node
    job.evict(pods[follower])
    assert job.ending()["type"] == "Complete"

    log = job.log(pods[1 - follower])
    assert 2 <= int(re.search(r"Resuming from step (\d+)", log)[1]) < 100
    assert re.findall(r"(?m)^step (\d+)/", log) == [str(step) for step in range(1, 101)]
    train(values | {"name": "whole", "output": bench.folder / "whole"})
    assert outcome_of(job.output) == outcome_of(bench.folder / "whole")
    bench.podtrain("download", job.output, bench.folder / "model").finish(0)
    models = (transformers.AutoModelForCausalLM.from_pretrained(bench.folder / at) for at in ("model", "whole/model"))
    torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


@pytest.mark.long
def test_two_pods_of_two_processes_train_on_through_a_sigkill_and_take_the_pod_back(bench):
    if not bench.settings.host_mounts:
        unavailable("This test signals the processes of pods, so the cluster must be on this machine.")
    drill = Drill(
        bench, "copies", steps=300, shard="node", kind="job", nodes=2, min_nodes=1, procs_per_node=2, max_failures=1
    )
    loss = lose(drill, None, sigkill, nodes=(0, 1))
    loss.check()
    again = drill.training(0, 1)
    assert loss.after.leader in again.members and again.position > loss.after.position
    drill.hurry()
    assert drill.job.ending()["type"] == "Complete"
    assert drill.run.checkpoints.newest().format == 3
    assert {row["processes"] for row in drill.run.history() if row["split"] == "train"} == {2, 4}
    train(drill.values | {"name": "whole", "output": bench.folder / "undisturbed"})
    assert outcome_of(drill.run.root) == outcome_of(bench.folder / "undisturbed")


def enforce_memory_limit(job, node, limit):
    """Stands in for the runtime, which applies no limits here. The cgroup and the OOM killer are the kernel's own.

    Returns the cgroup, which runc has made for this container alone.
    """
    job.running_pod(node)
    pid = eventually(lambda: job.processes(node), "the container's first process")[0].pid
    own, theirs = (re.search(r":memory:(.*)", Path(f"/proc/{each}/cgroup").read_text()) for each in ("self", pid))
    if not own or Path(own[1]) not in Path(theirs[1]).parents:
        pytest.skip("The containers have no memory cgroup of version 1 below that of the tests.")
    cgroup = Path(f"/sys/fs/cgroup/memory{theirs[1]}")
    (cgroup / "memory.limit_in_bytes").write_text(str(int(quantity_bytes(limit))))
    return cgroup


@pytest.mark.long
def test_a_memory_limit_kills_the_unsharded_job_and_not_the_sharded_one(bench):
    """The model has 103 million weights. With their gradient, Adam and a checkpoint's copy, they take 2.9 GB."""
    values, limit = causal_lm(bench.folder, None, 2), "2500Mi"
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 24, "num_attention_heads": 8}
    tokenizer = values["model"].pop("pretrained")
    values["model"] |= {"config": {"model_type": "llama", **sizes}, "tokenizer": tokenizer}

    def ending_with(shard):
        steps = {"train": {"max_steps": 2, "batch_size": 3, "shard": shard}}
        job = bench.job(f"limited-{shard}", values | steps, kind="job", nodes=3, memory=limit, max_failures=1)
        job.submit().finish(0)
        cgroups = [enforce_memory_limit(job, node, limit) for node in range(3)]

        def is_over():
            if any(map(has_killed, cgroups)):
                return "killed"
            return job.on_cluster.kind.final_condition(job.on_cluster.get()) and job.ending()["type"]

        ending = eventually(is_over, "a kill or the job's end", 600, pause=0.1)
        bench.podtrain("delete", job.file).finish(0)
        return ending

    assert ending_with("all") == "Complete"
    assert ending_with("none") == "killed"


def has_killed(cgroup):
    try:
        return "oom_kill 0" not in (cgroup / "memory.oom_control").read_text()
    except OSError:  # its container has ended
        return False
