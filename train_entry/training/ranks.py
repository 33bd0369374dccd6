"""The processes of a run. With one process, every collective here does nothing."""

import contextlib
import json
import os
import re
from collections.abc import Callable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from train_entry.errors import PodtrainError, whole_text

T = TypeVar("T")


class PeerLost(PodtrainError):
    """Another process went away during a collective."""


class Ranks:
    def __init__(self, rank: int = 0, size: int = 1, local_rank: int = 0, control: Any = None) -> None:
        self.rank = rank
        self.size = size
        self.local_rank = local_rank
        # Small messages go over gloo even on GPUs, where they then cost no device synchronisation.
        self._control = control

    @classmethod
    def from_environment(cls, timeout_seconds: float) -> "Ranks":
        """Joins the group that torchrun set up, if there is one."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        timeout = timedelta(seconds=timeout_seconds)
        with _peers():
            if not dist.is_initialized():
                dist.init_process_group("cpu:gloo,cuda:nccl" if torch.cuda.is_available() else "gloo", timeout=timeout)
            control = None if "gloo" in dist.get_backend() else dist.new_group(backend="gloo", timeout=timeout)
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, control)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    def share_of(self, count: int) -> range:
        """Process r of W takes items r, r + W, ..."""
        return range(self.rank, count, self.size)

    def add_in_place(self, tensor: torch.Tensor) -> None:
        if self.size > 1:
            with _peers():
                dist.all_reduce(tensor, group=self._control if tensor.is_cpu else None)

    def add(self, numbers: Sequence[float]) -> list[float]:
        """Each number, summed over the processes."""
        if self.size == 1:
            return list(numbers)
        tensor = torch.tensor(numbers, dtype=torch.float64)
        self.add_in_place(tensor)
        return tensor.tolist()

    def copy_from_main(self, tensors: Sequence[torch.Tensor]) -> None:
        for tensor in tensors if self.size > 1 else ():
            with _peers():
                dist.broadcast(tensor.detach(), 0, group=self._control if tensor.is_cpu else None)

    def bytes_from_main(self, content: bytes) -> bytes:
        if self.size == 1:
            return content
        buffer = bytearray(content) if self.is_main else bytearray()
        length = int(self.add([len(buffer)])[0])
        buffer = buffer or bytearray(length)
        if length:
            self.copy_from_main([torch.frombuffer(buffer, dtype=torch.uint8)])
        return bytes(buffer)

    def on_main(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on the main process alone, and gives every process its JSON result."""
        return json.loads(self.bytes_from_main(json.dumps(action()).encode() if self.is_main else b""))

    def gather(self, value: T) -> list[T]:
        """Every process's value, by rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        with _peers():
            dist.all_gather_object(values, value, group=self._control)
        return values


@contextlib.contextmanager
def _peers() -> Iterator[None]:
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
