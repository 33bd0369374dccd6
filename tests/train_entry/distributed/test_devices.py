import urllib.request

import pytest
import torch
from prometheus_client.parser import text_string_to_metric_families

from tests.support.processes import free_port
from tests.support.tasks.troubled_task import Line, line_experiment
from train_entry import Trainer
from train_entry.distributed.devices import check_gpu_works, is_out_of_memory


@pytest.mark.gpu
def test_compute_time_includes_the_work_that_the_gpu_does_after_its_launch(tmp_path):
    events = []

    class Heavy(Line):
        def losses(self, output, batch):
            events[:] = [torch.cuda.Event(enable_timing=True) for _ in range(2)]
            events[0].record()
            torch.cuda._sleep(500_000_000)  # in clock cycles, while the host goes on
            events[1].record()
            return super().losses(output, batch)

    port = free_port()
    keys = {"logging": {"prometheus_port": port}, "validation": {"every_steps": 2}}
    with Trainer(line_experiment(tmp_path, **keys), Heavy()) as trainer:
        trainer.step()
        with urllib.request.urlopen(f"http://127.0.0.1:{port}/metrics") as response:
            metrics = {each.name: each.samples for each in text_string_to_metric_families(response.read().decode())}
    assert metrics["podtrain_compute_duration_seconds"][0].value >= events[0].elapsed_time(events[1]) / 1000


@pytest.mark.gpu
def test_a_working_gpu_passes_the_check_and_its_memory_error_is_known():
    check_gpu_works(0)
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**42, device="cuda")
    assert is_out_of_memory(caught.value)


def test_an_allocation_that_the_host_refuses_is_known_as_out_of_memory():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**55)
    assert is_out_of_memory(caught.value) and not is_out_of_memory(RuntimeError("shapes do not match"))
