"""The processes of a run, and the collectives among them."""

import contextlib
import functools
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from train_entry.distributed import values
from train_entry.errors import PeerLost, whole_text

T = TypeVar("T")

_ABORT_TAG = 0x7AB0
_CONNECTING = timedelta(seconds=60)
_SHORT_BYTES = 248


class Pending:
    """A collective that has been started. Its tensors must be left alone until `wait` returns."""

    def __init__(self, wait: Callable[[], None] = lambda: None) -> None:
        self.wait = wait


class Ranks:
    """This process's place in the process group. With one process, every collective does nothing.

    A collective raises `PeerLost` when another process has gone away.
    """

    def __init__(
        self,
        rank: int = 0,
        world_size: int = 1,
        local_rank: int = 0,
        cpu_group: Any = None,
        timeout_seconds: float = 3600,
    ) -> None:
        self.rank = rank
        self.world_size = world_size
        self.local_rank = local_rank
        # Small messages go over gloo even on GPUs, where they then cost no device synchronisation.
        self._cpu_group = cpu_group
        self.is_waiting = False
        """Whether this process waits in a collective, and so is not the one that holds the others up."""
        self._timeout = timedelta(seconds=timeout_seconds)
        self._is_aborted = False
        self._group: Any = None
        self._world = self
        """The ranks that these are a subgroup of, or else themselves."""
        self._subgroups: list[Ranks] = []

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
        return cls(dist.get_rank(), dist.get_world_size(), local_rank, cpu_group, timeout_seconds)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def process_group(self) -> Any:
        return self._group or dist.group.WORLD

    @property
    def is_aborted(self) -> bool:
        return self._world._is_aborted

    def split(self, groups: Sequence[Sequence[int]]) -> "Ranks":
        """Returns this rank's place in the one of `groups` that it is in. This is a collective."""
        (own,) = [list(each) for each in groups if self.rank in each]
        if len(own) == self.world_size:
            return self
        subgroup = Ranks(own.index(self.rank), len(own), self.local_rank, None, self._timeout.total_seconds())
        subgroup._world = self
        if len(own) > 1:
            backend, options = (
                ("cpu:gloo,cuda:nccl", abortable_nccl()) if "nccl" in dist.get_backend() else ("gloo", None)
            )
            self.barrier()  # connecting cannot be called off, so it begins only once all are there
            with self._waiting():
                subgroup._group, _ = dist.new_subgroups_by_enumeration(groups, _CONNECTING, backend, options)
            subgroup._group.set_timeout(self._timeout)
            subgroup._cpu_group = subgroup._group
            self._subgroups.append(subgroup)
        return subgroup

    def abort(self) -> None:
        """Makes every collective of this process raise `PeerLost`, those that wait included. Any thread may call it."""
        was_aborted, self._is_aborted, group = self._is_aborted, True, self.process_group
        if was_aborted or group is None:
            return
        group.abort()
        # That frees NCCL, and not gloo. But gloo closes all its connections when a receive times out.
        for peer in set(range(self.world_size)) - {self.rank}:
            with contextlib.suppress(RuntimeError):
                (self._cpu_group or group).recv([torch.empty(1)], peer, _ABORT_TAG).wait(timedelta(milliseconds=1))
        for subgroup in self._subgroups:
            subgroup.abort()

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

    def minimum(self, number: int) -> int:
        """Returns the lowest of the ranks' numbers."""
        tensor = torch.tensor([number])
        self._start(functools.partial(dist.all_reduce, op=dist.ReduceOp.MIN), tensor).wait()
        return int(tensor)

    def barrier(self) -> None:
        """Returns once every rank has called it. It does not wait for a GPU."""
        self.all_reduce_numbers([0])

    def broadcast(self, tensors: Iterable[torch.Tensor], source: int = 0) -> None:
        """Overwrites each tensor with the source's."""
        for tensor in tensors:
            self._start(functools.partial(dist.broadcast, group_src=source), tensor.detach()).wait()

    def broadcast_json(self, value: Any, source: int = 0) -> Any:
        """Returns the source's `value`, as JSON values."""
        content = json.dumps(value).encode() if self.rank == source else b""
        (length,) = self.all_reduce_numbers([len(content)])
        buffer = bytearray(content.ljust(int(length)))
        self.broadcast([torch.frombuffer(buffer, dtype=torch.uint8)], source)
        return json.loads(buffer)

    def run_on_main(self, action: Callable[[], Any]) -> Any:
        """Runs `action` on rank 0 alone, and returns its result, as JSON values, on every rank."""
        return self.broadcast_json(action() if self.is_main else None)

    def all_gather_values(self, value: T) -> list[T]:
        """Returns every rank's value, in the order of the ranks. It may hold only what `values.encode` takes."""
        if self.world_size == 1:
            return [value]
        content = values.encode(value)
        # A short value travels with its length, and so takes one collective.
        heads = self._all_gather_padded(len(content).to_bytes(8) + content[:_SHORT_BYTES], 8 + _SHORT_BYTES)
        lengths, contents = [int.from_bytes(head[:8]) for head in heads], [head[8:] for head in heads]
        if max(lengths) > _SHORT_BYTES:
            contents = self._all_gather_padded(content, max(lengths))
        return [values.decode(each[:length]) for each, length in zip(contents, lengths, strict=True)]

    def _all_gather_padded(self, content: bytes, size: int) -> list[bytes]:
        part = torch.frombuffer(bytearray(content.ljust(size)), dtype=torch.uint8)
        whole = part.new_empty(self.world_size, size)
        self.start_all_gather(whole, part).wait()
        return [row.tobytes() for row in whole.numpy()]

    def _start(self, collective: Callable[..., Any], *tensors: Any) -> Pending:
        if self.world_size == 1:
            return Pending()
        group = self._cpu_group if tensors[-1].is_cpu else self._group
        with self._waiting():
            work = collective(*tensors, group=group, async_op=True)

        def wait() -> None:
            with self._waiting():
                # Without a time limit, NCCL would only make the stream wait, and never raise. The weights would then
                # be updated from a gradient that a dead peer has left half reduced.
                work.wait(self._timeout)

        return Pending(wait)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wraps a call that may wait for peers. After `abort` it raises `PeerLost`, even if the call returns."""
        self._world.is_waiting = True
        try:
            with _detecting_lost_peers():
                self._raise_if_aborted()
                yield
                self._raise_if_aborted()
        except RuntimeError:
            self._raise_if_aborted()
            raise
        finally:
            self._world.is_waiting = False

    def _raise_if_aborted(self) -> None:
        if self.is_aborted:
            raise PeerLost("the group was called off")


def abortable_nccl() -> Any:
    """Returns the options of a non-blocking NCCL communicator, which alone can be aborted while it connects."""
    options = dist.ProcessGroupNCCL.Options()
    options.config.blocking = 0
    return options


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
    is_nccl = re.search("NCCL|CUDA", str(error))
    signs = "ncclRemoteError|before timing out" if is_nccl else "transport|connect|socket|timed? ?out|pipe"
    return bool(re.search(signs, str(error), re.IGNORECASE))
