"""A pod that asks for GPUs checks them, and trains on each."""

from unittest import mock

import pytest
import torch

from tests.support.processes import as_pod
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import folder_of
from train_entry import InputError
from train_entry.distributed.devices import check_gpu_works, choose_device
from train_entry.distributed.ranks import Ranks
from train_entry.selftest.machine import describe_machine


@pytest.mark.long
@pytest.mark.gpu_coverage
def test_the_workers_that_torchrun_starts_train_on_the_pods_gpus(gpu, tmp_path):
    values = line_experiment(tmp_path, cluster={"gpus": 2})
    assert "processes: 2 (cuda, bf16)" in as_pod(values, 0, PET_NPROC_PER_NODE="2")
    assert folder_of(values["output"]).status().state == "succeeded"


def test_a_gpu_that_is_too_old_for_torch_is_refused_at_its_first_kernel(gpu):
    check_gpu_works(1)
    assert gpu.peak[1] and not gpu.peak[0]
    too_old = RuntimeError("CUDA error: no kernel image is available for execution on the device")
    with mock.patch.object(torch, "ones", side_effect=too_old), pytest.raises(InputError, match="no kernel image"):
        check_gpu_works(1)


def test_each_process_needs_a_gpu_of_its_own(gpu):
    assert choose_device("auto", 1, 2) == torch.ones(1, device="cuda").device == torch.device("cuda:1")
    with pytest.raises(InputError, match="2 processes cannot share cuda:0"):
        choose_device("cuda:0", 0, 2)
    with pytest.raises(InputError, match="cuda:2 is needed, and torch sees 2 GPUs"):
        choose_device("cuda", 2, 3)


def test_the_selftest_describes_the_gpu_or_gives_torchs_reason_for_none(gpu):
    facts = describe_machine(Ranks(), torch.device("cuda:0"), gpus=1).figures
    assert (facts["gpu"], facts["nccl"]) == ("compute capability 9.0, 80 GiB", "2.29.7")
    with mock.patch.object(torch.cuda, "init", side_effect=RuntimeError("Found no NVIDIA driver")):
        assert describe_machine(Ranks(), torch.device("cpu"), gpus=0).figures["gpu"] == "none: Found no NVIDIA driver"
