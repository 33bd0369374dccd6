"""The processes of a run, and the collectives among them."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from train_entry.errors import PeerLost, whole_text

T = TypeVar("T")


class Pending:
    """A collective that has been started. Its tensors must be left alone until `wait` returns."""

    def __init__(self, work: Any = None) -> None:
        self._work = work

    def wait(self) -> None:
        if self._work:
            with _detecting_lost_peers():
                self._work.wait()


class Ranks:
    """This process's place in the process group. With one process, every collective does nothing.

    A collective raises `PeerLost` when another process has gone away.
    """

    def __init__(self, rank: int = 0, world_size: int = 1, local_rank: int = 0, cpu_group: Any = None) -> None:
        self.rank = rank
        self.world_size = world_size
        self.local_rank = local_rank
        # Small messages go over gloo even on GPUs, where they then cost no device synchronisation.
        self._cpu_group = cpu_group

    @classmethod
    def from_environment(cls, timeout_seconds: float) -> "Ranks":
        """Joins the group that torchrun set up, if there is one."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        timeout = timedelta(seconds=timeout_seconds)
        with _detecting_lost_peers():
            if not dist.is_initialized():
                dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=timeout)
            cpu_group = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=timeout)
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, cpu_group)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def own_indices(self, count: int) -> range:
        """Returns this rank's share of `count` items: rank r of W takes r, r + W, and so on."""
        return range(self.rank, count, self.world_size)

    def all_reduce(self, tensor: torch.Tensor) -> None:
        """Replaces the tensor with its sum over the ranks."""
        self.start_all_reduce(tensor).wait()

    def start_all_reduce(self, tensor: torch.Tensor) -> Pending:
        return self._start(dist.all_reduce, tensor)

    def start_all_to_all(self, received: torch.Tensor, sent: torch.Tensor) -> Pending:
        """Cuts `sent` into a part for each rank, and fills `received` with the part that each has for this one."""
        if self.world_size == 1 and received is not sent:
            received.copy_(sent)
        return self._start(dist.all_to_all_single, received, sent)

    def start_all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> Pending:
        """Fills `whole` with every rank's `part`, in the order of the ranks."""
        if self.world_size == 1:
            whole.copy_(part)
        return self._start(dist.all_gather, list(whole.view(self.world_size, -1)), part)

    def all_reduce_numbers(self, numbers: Sequence[float]) -> list[float]:
        """Returns the sum of each number over the ranks."""
        if self.world_size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        self.all_reduce(tensor)
        return tensor.tolist()

    def barrier(self) -> None:
        """Returns once every rank has called it. It does not wait for a GPU."""
        self.all_reduce_numbers([0])

    def broadcast(self, tensors: Iterable[torch.Tensor]) -> None:
        """Overwrites each tensor with rank 0's."""
        if self.world_size > 1:
            with _detecting_lost_peers():
                for tensor in tensors:
                    dist.broadcast(tensor.detach(), 0, group=self._group_for(tensor))

    def broadcast_bytes(self, content: bytes) -> bytes:
        """Returns rank 0's `content`."""
        if self.world_size == 1:
            return content
        length = int(self.all_reduce_numbers([len(content) if self.is_main else 0])[0])
        buffer = bytearray(content) if self.is_main else bytearray(length)
        if length:
            self.broadcast([torch.frombuffer(buffer, dtype=torch.uint8)])
        return bytes(buffer)

    def run_on_main(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0 alone, and returns its result, as JSON values, on every rank."""
        return json.loads(self.broadcast_bytes(json.dumps(action()).encode() if self.is_main else b""))

    def all_gather_object(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks."""
        if self.world_size == 1:
            return [value]
        values: list[Any] = [None] * self.world_size
        with _detecting_lost_peers():
            dist.all_gather_object(values, value, group=self._cpu_group)
        return values

    def _start(self, collective: Callable[..., Any], *tensors: Any) -> Pending:
        if self.world_size == 1:
            return Pending()
        with _detecting_lost_peers():
            return Pending(collective(*tensors, group=self._group_for(tensors[-1]), async_op=True))

    def _group_for(self, tensor: torch.Tensor) -> Any:
        return self._cpu_group if tensor.is_cpu else None


@contextlib.contextmanager
def _detecting_lost_peers() -> Iterator[None]:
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
    signs = "ncclRemoteError" if re.search("NCCL|CUDA", str(error)) else "transport|connect|socket|timed? ?out|pipe"
    return bool(re.search(signs, str(error), re.IGNORECASE))
