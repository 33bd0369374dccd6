"""Forms groups as a job's pods do, and aborts each while a collective is under way.

On a GPU the groups are of one process, over NCCL. That shows that a communicator can be aborted and made again, and not
what happens when a peer dies.
"""

import os

import torch
import torch.distributed as dist

from benchmarks.gpu_check.device import announce_device
from train_entry.distributed import process_group
from train_entry.distributed.ranks import Ranks
from train_entry.errors import PeerLost


def main() -> None:
    os.environ.update(TORCH_NCCL_ASYNC_ERROR_HANDLING="0", TORCH_NCCL_RETHROW_CUDA_ERRORS="0", GLOO_SOCKET_IFNAME="lo")
    device = torch.device(announce_device())
    store = process_group.host_store()
    for number in range(1, 4):
        ranks = process_group.connect(store.port, number, Ranks(), device, 30, lambda: False)
        ranks.world_size = 2  # so that it makes the calls which it skips when it is alone
        values = torch.randn(1 << 20, device=device)
        received = torch.zeros_like(values)
        ranks.start_all_to_all(received, values).wait()
        torch.testing.assert_close(received, values, rtol=0, atol=0)
        assert ranks.all_reduce_numbers([number]) == [number]

        pending = ranks.start_all_reduce(values)
        ranks.world_size = 1
        ranks.abort()
        try:
            pending.wait()
        except PeerLost:
            print(f"Group {number} ({dist.get_backend()}): an all-to-all arrived, and an aborted all-reduce raised.")
        else:
            raise AssertionError("The result of an aborted collective would be used.")
        process_group.disconnect(ranks)
    assert torch.ones(8, device=device).sum().item() == 8, "The device does not work after the aborts."


if __name__ == "__main__":
    main()
