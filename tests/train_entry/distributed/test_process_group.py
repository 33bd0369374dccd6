"""Groups that are aborted and formed again in the same processes."""

import os
import threading
import time
from unittest import mock

import psutil
import pytest
import torch
import torch.distributed as dist

from tests.support.processes import free_port, on_ranks
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost

CPU = torch.device("cpu")


def regroup_beside_a_silent_peer(port):
    rank = int(os.environ["RANK"])
    store = dist.TCPStore("127.0.0.1", port, is_master=True, wait_for_workers=False) if rank == 0 else None
    ranks = process_group.connect(port, 1, Ranks(rank, 3), CPU, 600, lambda: False)
    ranks.barrier()
    if rank == 2:  # its connections stay open, as a frozen pod's do
        return None
    threading.Timer(0.5, ranks.abort).start()
    with pytest.raises(PeerLost):
        ranks.all_reduce(torch.ones(1 << 20))

    open_files, sums = [], []
    for number in range(2, 7):
        process_group.disconnect(ranks)
        ranks = process_group.connect(port, number, Ranks(1 - rank, 2), CPU, 600, lambda: False)
        dist.all_reduce(value := torch.tensor(dist.get_rank() + 1))  # as a task of the user's may
        sums.append(int(value))
        open_files.append(psutil.Process().num_fds())
        time.sleep(0.2)
    _outliving.append(store)
    return sums, open_files[-1] - open_files[1]


_outliving = []


def test_an_abort_frees_a_collective_with_a_silent_peer_and_later_groups_leak_nothing():
    for sums, leaked in on_ranks(3, regroup_beside_a_silent_peer, free_port())[:2]:
        assert sums == [3] * 5 and leaked <= 1


def test_a_group_that_is_called_off_before_all_have_come_holds_nobody():
    store, deadline = process_group.host_store(), time.monotonic() + 0.3
    with pytest.raises(PeerLost, match="called off"):
        process_group.connect(store.port, 1, Ranks(0, 2), CPU, 600, lambda: time.monotonic() > deadline)


class NcclWork:
    """A stand-in for NCCL's work. As in torch's source, only a wait with a time limit learns of a failure."""

    def __init__(self, error, on_wait):
        self.error, self.on_wait = error, on_wait

    def wait(self, timeout=None):
        self.on_wait()
        if timeout and self.error:
            raise dist.DistBackendError(self.error)


@pytest.mark.parametrize(
    ("error", "aborts"),
    [
        ("NCCL error: remote process exited or there was a network error. ncclRemoteError", False),
        ("Watchdog caught collective operation timeout: WorkNCCL(SeqNum=7) ran for 9 ms before timing out.", False),
        ("NCCL error: unhandled system error. ncclSystemError", True),
        (None, True),
    ],
)
def test_no_result_of_nccl_is_used_once_a_peer_is_lost(monkeypatch, error, aborts):
    ranks = Ranks(0, 2)
    monkeypatch.setattr(dist, "group", mock.MagicMock())
    monkeypatch.setattr(dist, "all_reduce", lambda *_, **__: NcclWork(error, ranks.abort if aborts else lambda: None))
    pending = ranks.start_all_reduce(torch.ones(1))
    with pytest.raises(PeerLost):
        pending.wait()
