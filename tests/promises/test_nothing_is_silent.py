"""A run that cannot give what was asked for says why, once, and does not call itself a success."""

import math
import socket

import numpy as np
import pytest
import torch
import torch.distributed as dist

from launcher.actions.checking.previewing import describe_data
from tests.support.processes import as_pod, free_port, podtrain, write_experiment
from tests.support.tasks.troubled_task import Line, line_experiment
from tests.support.training import fit, folder_of, history
from train_entry import Callback, InputError, Trainer, TrainingError, load_experiment
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost
from train_entry.runs.attempts import Attempts
from train_entry.training.loader import Loader

GPU_LIMIT = {"spec": {"containers": [{"name": "pytorch", "resources": {"limits": {"nvidia.com/gpu": 1}}}]}}


def test_a_pod_whose_gpu_cannot_be_used_fails_at_once(tmp_path):
    values = line_experiment(tmp_path, cluster={"gpus": 1})
    said = as_pod(values, 2, CUDA_VISIBLE_DEVICES="")
    assert "was given GPUs" in said and ("not compiled with CUDA" in said or torch.version.cuda)
    assert folder_of(values["output"]).status().attempts == 1 and history(values["output"]) == []


@pytest.mark.parametrize(("cluster", "asks"), [({}, False), ({"gpus": 8}, True), ({"pod": GPU_LIMIT}, True)])
def test_gpus_may_be_asked_for_in_the_pod_template(tmp_path, cluster, asks):
    assert load_experiment(line_experiment(tmp_path, cluster=cluster)).cluster_config.asks_for_gpus == asks


def test_running_out_of_gpu_memory_fails_once_and_names_the_key(tmp_path):
    """The task raises torch's own error, as a stand-in for a GPU. A local run does not need the cluster's GPUs."""
    values = line_experiment(tmp_path, "out of memory", cluster={"gpus": 1})
    said = podtrain("run", write_experiment(tmp_path, values), code=1).stderr
    assert "train.micro_batches" in said and "Tried to allocate 2.00 GiB" in said and "Traceback" not in said
    assert folder_of(values["output"]).status().attempts == 1


def test_the_reason_has_every_line_of_an_error(tmp_path):
    values = line_experiment(tmp_path, "many lines", cluster={"max_failures": 1})
    podtrain("run", write_experiment(tmp_path, values), code=1)
    assert "Error while creating /dev/shm/x" in folder_of(values["output"]).status().reason


@pytest.mark.parametrize(
    ("error", "is_lost"),
    [
        (RuntimeError("[gloo/transport/tcp/pair.cc:547] Connection closed by peer\nsecond line"), True),
        (dist.DistBackendError("NCCL error\nncclRemoteError: a remote process exited\nsecond line"), True),
        (dist.DistBackendError("NCCL timeout in: NCCLUtils.cpp:224\nsecond line"), True),
        (dist.DistBackendError("[1] is setting up NCCL communicator and retrieving ncclUniqueId\nsecond line"), True),
        (dist.DistBackendError("NCCL error\nncclSystemError: System call (e.g. socket) failed\nsecond line"), False),
        (RuntimeError("CUDA error: an illegal memory access was encountered\nsecond line"), False),
        (RuntimeError("Invalid scalar type\nsecond line"), False),
    ],
)
def test_only_a_lost_peer_is_told_as_lost_contact(monkeypatch, error, is_lost):
    """With a stand-in for the collective."""

    def fail(*arguments, **keywords):
        raise error

    monkeypatch.setattr(dist, "all_reduce", fail)
    with pytest.raises(PeerLost if is_lost else type(error), match="second line"):
        Ranks(0, 2).all_reduce_numbers([1])


def constant_column(tmp_path, metric):
    (tmp_path / "train.csv").write_text("x,a,b\n-1,-1,0\n0,0,1\n1,1,0\n")
    (tmp_path / "val.csv").write_text("x,a,b\n-2,-2,0\n2,2,0\n")
    data = {"train": tmp_path / "train.csv", "val": tmp_path / "val.csv", "features": "x", "targets": ["a", "b"]}
    return {"name": "a", "task": "probe", "output": tmp_path / "run", "data": data, "validation": {"metric": metric}}


@pytest.mark.parametrize("metric", ["pearson", "r2", "pearson_b"])
def test_a_metric_that_a_constant_column_leaves_undefined_is_refused(tmp_path, metric):
    for check in (fit, lambda values: describe_data(load_experiment(values))):
        with pytest.raises(InputError, match="column 'b' has the same value in every validation row"):
            check(constant_column(tmp_path, metric))
    fit(constant_column(tmp_path, "pearson_a"))


def test_a_run_whose_metric_was_never_finite_fails_and_keeps_its_weights(tmp_path):
    class Undefined(Line):
        def metrics(self):
            return {"ratio": "max"}

        def scores(self, statistics, losses):
            return {"ratio": math.nan}

    values = line_experiment(tmp_path, validation={"metric": "ratio"})
    values["data"]["val_fraction"] = 0.2
    for _ in range(2):
        with pytest.raises(TrainingError, match="ratio was not finite at any validation"):
            Trainer(values, Undefined()).fit()
        folder = folder_of(values["output"])
        assert (folder.status().state, folder.checkpoints.newest_step(), folder.models.current().step) == (
            "failed",
            4,
            4,
        )


def test_a_warm_up_that_covers_the_run_is_named(tmp_path, messages):
    values = line_experiment(tmp_path, schedule={"type": "linear", "warmup_fraction": 0.1})
    with pytest.raises(InputError, match=r"schedule\.warmup_fraction: .* no weight would move"):
        fit(values, {"train.max_steps": 1})
    fit(values, {"schedule.warmup_steps": 100})
    assert "warm-up of 100 steps covers the whole run of 4, so the learning rate rises only to 3e-05" in messages.text


class Contrastive(Line):
    needs_micro_batches = True

    def check(self):
        pass


def test_a_task_can_demand_that_micro_batches_are_set(tmp_path):
    with pytest.raises(InputError, match=r"train\.micro_batches: this task's loss depends"):
        Trainer(line_experiment(tmp_path), Contrastive())
    assert Trainer(line_experiment(tmp_path, train={"epochs": 1, "micro_batches": 2}), Contrastive()).fit().step == 2


def test_a_weight_without_a_gradient_moves_as_one_whose_gradient_is_zero(tmp_path):
    """Stored runs rely on this, so it must stay, although torch skips such a weight."""

    class WithUnused(Line):
        def build_model(self):
            model = super().build_model()
            model.unused = torch.nn.Parameter(torch.ones(1))
            return model

    trainer = Trainer(line_experiment(tmp_path, optimizer={"lr": 0.1, "weight_decay": 0.5}), WithUnused())
    trainer.fit()
    np.testing.assert_allclose(trainer.model.unused.item(), (1 - 0.1 * 0.5) ** 4, rtol=1e-6)


def test_a_trainer_that_cannot_start_frees_its_port_and_its_claim(tmp_path, monkeypatch):
    port = free_port()
    values = line_experiment(tmp_path, logging={"prometheus_port": port})

    def fail(*arguments):
        raise InputError("the store said no")

    for target in (f"{Attempts.__module__}.Attempts.claim", "train_entry.runs.folder.RunFolder.write_record"):
        with monkeypatch.context() as patch, pytest.raises(InputError, match="said no"):
            patch.setattr(target, fail)
            Trainer(values)
        socket.create_server(("", port)).close()
    assert folder_of(values["output"]).status().state == "failed"


@pytest.mark.parametrize("within_step", [True, False])
def test_a_clean_up_that_fails_hides_no_earlier_error(tmp_path, monkeypatch, within_step):
    class Failing(Callback):
        def on_step(self, trainer, step, losses):
            raise ValueError("the first error")

    values = line_experiment(tmp_path)
    monkeypatch.setattr(Loader, "close", lambda loader: 1 / 0)
    with pytest.raises(ValueError, match="the first error"), Trainer(values, callbacks=[Failing()]) as trainer:
        trainer.fit() if within_step else Failing().on_step(trainer, 0, {})
    status = folder_of(values["output"]).status()
    assert status.state == "failed" and ("the first error" in status.reason) == within_step
