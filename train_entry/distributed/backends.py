"""What differs between gloo and NCCL when a peer is lost: how each reports it, and how each is aborted."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from train_entry.errors import PeerLost, whole_text

_ABORT_TAG = 0x7AB0
_LOST_BY_GLOO = "transport|connect|socket|timed? ?out|pipe"
_LOST_BY_NCCL = "ncclRemoteError|before timing out|NCCL timeout|retrieving ncclUniqueId"


def nonblocking_nccl(timeout: timedelta) -> Any:
    """Returns the options of a non-blocking NCCL communicator, which another thread may abort during a call."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    options._timeout = timeout  # torch warns if it differs from the group's
    return options


def close_gloo(group: Any) -> None:
    """Closes a group's gloo connections. Its `abort` leaves them open, but a receive that times out closes them all."""
    for peer in set(range(group.size())) - {group.rank()}:
        with contextlib.suppress(RuntimeError):
            group.recv([torch.empty(1)], peer, _ABORT_TAG).wait(timedelta(milliseconds=1))


def abort_nccl(groups: Sequence[Any]) -> None:
    """Aborts the groups' NCCL communicators at the same time, since each abort waits for all kernels on the GPU.

    `ncclGroupStart` cannot join them. It holds for one thread, and torch runs each abort in a new one.
    """
    with ThreadPoolExecutor(len(groups), "podtrain-abort") as pool:
        list(pool.map(lambda group: group.abort(), groups))


@contextlib.contextmanager
def detecting_lost_peers() -> Iterator[None]:
    """Turns a backend's error into `PeerLost` if another process caused it."""
    try:
        yield
    except RuntimeError as error:
        if not _is_lost_contact(error):
            raise
        raise PeerLost(f"lost contact with another process ({whole_text(error)})") from error


def _is_lost_contact(error: RuntimeError) -> bool:
    """Whether a collective failed because of another process, and not of this one's memory, device or arguments."""
    if isinstance(error, dist.DistNetworkError | dist.DistStoreError):
        return True
    # The text of any NCCL error may mention sockets. gloo raises plain RuntimeErrors.
    is_nccl = re.search("NCCL|CUDA", str(error))
    return bool(re.search(_LOST_BY_NCCL if is_nccl else _LOST_BY_GLOO, str(error), re.IGNORECASE))
