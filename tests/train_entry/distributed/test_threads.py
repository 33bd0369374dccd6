"""Background work leaves the cores to the loop."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from tests.support.training import fit
from train_entry.checkpointing.tensor_file import Snapshot
from train_entry.data.plan import BatchPlan


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


@pytest.mark.parametrize(("owner", "method"), [(Snapshot, "is_finite"), (BatchPlan, "micro_batches")])
def test_only_the_background_is_held_to_one_core(make, two_threads, monkeypatch, owner, method):
    seen, real = set(), getattr(owner, method)

    def watched(*arguments):
        seen.add((threading.current_thread() is threading.main_thread(), torch.get_num_threads()))
        return real(*arguments)

    monkeypatch.setattr(owner, method, watched)
    fit(make(), {"data.workers": 2})
    assert seen == {(False, 1)}
    assert torch.get_num_threads() == 2
    with ThreadPoolExecutor(1) as users_own:
        assert users_own.submit(torch.get_num_threads).result() == 2
