"""A pod that asks for GPUs checks them, and trains on each."""

from unittest import mock

import pytest
import torch

from tests.support.processes import as_pod
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import folder_of
from train_entry import InputError
from train_entry.distributed.devices import check_gpu_works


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
