"""The processes of a run, and the collectives among them."""

import contextlib
import functools
import json
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from train_entry.distributed import values
from train_entry.distributed.backends import abort_nccl, close_gloo, detecting_lost_peers, nonblocking_nccl
from train_entry.errors import PeerLost

T = TypeVar("T")

_CONNECTING = timedelta(seconds=60)
_SHORT_BYTES = 248
_HAS_NEW_NAMES = torch.__version__ >= "2.13"
_all_gather = dist.all_gather_single if _HAS_NEW_NAMES else dist.all_gather_into_tensor
_reduce_scatter = dist.reduce_scatter_single if _HAS_NEW_NAMES else dist.reduce_scatter_tensor


class Pending:
    """A collective that has been started. Its tensors must be left alone until one of its waits has returned.

    It keeps the collective's output alive for as long as it is itself kept.
    """

    def __init__(self, wait: Callable[[bool], None] = lambda blocks_host: None) -> None:
        self._wait = wait

    def wait(self) -> None:
        """Blocks the host until the collective has ended."""
        self._wait(True)

    def wait_on_stream(self) -> None:
        """Makes the GPU's current stream wait for the collective, and returns at once. On CPU it is `wait`.

        A GPU's result may be wrong until `Ranks.synchronize` has returned, so nothing may be kept before that.
        """
        self._wait(False)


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
        self._has_connected_gpus = False
        self._unsynchronized: torch.device | None = None
        """The GPU on which this group has started a collective since the last `synchronize`."""

    @classmethod
    def from_environment(cls, timeout_seconds: float) -> "Ranks":
        """Joins the group that torchrun set up, if there is one."""
        local_rank = int(os.environ.get("LOCAL_RANK", 0))
        if not dist.is_initialized() and int(os.environ.get("WORLD_SIZE", 1)) == 1:
            return cls()
        timeout = timedelta(seconds=timeout_seconds)
        with detecting_lost_peers():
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
            backend, options = ("cpu:gloo,cuda:nccl", nonblocking_nccl(_CONNECTING)) if _has_nccl() else ("gloo", None)
            self.barrier()  # connecting cannot be called off, so it begins only once all are there
            with self._waiting():
                subgroup._group, _ = dist.new_subgroups_by_enumeration(groups, _CONNECTING, backend, options)
            subgroup._group.set_timeout(self._timeout)
            subgroup._cpu_group = subgroup._group
            self._subgroups.append(subgroup)
        return subgroup

    def abort(self) -> None:
        """Makes every collective of this process raise `PeerLost`, those that wait included. Any thread may call it."""
        was_aborted, self._is_aborted = self._is_aborted, True
        # NCCL makes a communicator in its first collective, which may have begun just before the last abort.
        if (was_aborted and not self._world.is_waiting) or self.process_group is None:
            return
        family = [self, *self._subgroups]
        for ranks in family:
            close_gloo(ranks._cpu_group or ranks.process_group)
        abort_nccl([ranks.process_group for ranks in family])

    def synchronize(self) -> None:
        """Blocks the host until the GPU has ended the collectives of these ranks and of their subgroups.

        This is a collective. It raises `PeerLost` if any since the last call has failed or was aborted, on any rank.
        """
        if self.world_size == 1:
            return
        # A communicator ends its collectives in order, and keeps its error. So one more stands for all of them.
        family = [*reversed(self._subgroups), self]
        lasts = [each.start_all_reduce(torch.zeros(1, device=gpu)) for each in family if (gpu := each._unsynchronized)]
        for pending in lasts:
            pending.wait()
        for ranks in family:
            ranks._unsynchronized = None
        if _has_nccl():  # an aborted kernel stops waiting for its data, and may pass wrong values to a healthy peer
            self.barrier()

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
        # Without sizes, torch calls `ncclAlltoAll`, and takes a non-blocking communicator's "in progress" for an error.
        sizes = [len(sent) // self.world_size] * self.world_size
        all_to_all = functools.partial(dist.all_to_all_single, output_split_sizes=sizes, input_split_sizes=sizes)
        return self._start(all_to_all, received, sent)

    def start_all_gather(self, whole: torch.Tensor, part: torch.Tensor) -> Pending:
        """Fills `whole` with every rank's `part`, in the order of the ranks."""
        if self.world_size == 1:
            whole.copy_(part)
        return self._start(_all_gather, whole.view(-1), part.view(-1))

    def start_reduce_scatter(self, part: torch.Tensor, whole: torch.Tensor) -> Pending:
        """Fills `part` with this rank's part of the sum of every rank's `whole`."""
        if self.world_size == 1:
            part.copy_(whole)
        return self._start(_reduce_scatter, part.view(-1), whole.view(-1))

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
        if self.world_size == 1:
            return
        is_on_gpu = False
        for tensor in filter(torch.numel, tensors):
            content = as_bytes(tensor)
            self._start(functools.partial(dist.broadcast, group_src=source), content).wait_on_stream()
            if content.data_ptr() != tensor.data_ptr():
                tensor.detach().copy_(content.view(tensor.dtype).view(tensor.shape))
            is_on_gpu |= not tensor.is_cpu
        if is_on_gpu:
            self.synchronize()

    def broadcast_json(self, value: Any, source: int = 0) -> Any:
        """Returns the source's `value`, as JSON values."""
        content = json.dumps(value).encode() if self.rank == source else b""
        (length,) = self.all_reduce_numbers([len(content)])
        buffer = bytearray(content.ljust(int(length)))
        self.broadcast([torch.frombuffer(buffer, dtype=torch.uint8)], source)
        return json.loads(buffer)

    def send(self, tensor: torch.Tensor, receiver: int) -> None:
        """Sends a tensor to one rank, which calls `receive`. The other ranks take no part.

        NCCL connects the two at their first GPU tensor, and cannot be called off then. So send one on the host first.
        """
        self._transfer(functools.partial(dist.isend, group_dst=receiver), tensor)

    def receive(self, tensor: torch.Tensor, sender: int) -> None:
        """Fills a contiguous tensor. A GPU's values may be wrong until a later `barrier` has returned."""
        self._transfer(functools.partial(dist.irecv, group_src=sender), tensor)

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

    def _transfer(self, send_or_receive: Callable[..., Any], tensor: torch.Tensor) -> None:
        if tensor.numel():
            self._launch(send_or_receive, as_bytes(tensor)).wait()

    def _start(self, collective: Callable[..., Any], *tensors: torch.Tensor) -> Pending:
        if self.world_size == 1:
            return Pending()
        if not tensors[0].is_cpu:
            if not self._has_connected_gpus:  # NCCL connects now, which cannot be called off, so all must be there
                self.barrier()
            self._has_connected_gpus, self._unsynchronized = True, tensors[0].device
        return self._launch(functools.partial(collective, async_op=True), *tensors)

    def _launch(self, operation: Callable[..., Any], *tensors: torch.Tensor) -> Pending:
        is_on_gpu = not tensors[0].is_cpu
        with self._waiting():
            work = operation(*tensors, group=self._group if is_on_gpu else self._cpu_group)

        def wait(blocks_host: bool) -> None:
            with self._waiting():
                if blocks_host or not is_on_gpu:
                    work.wait(self._timeout)
                else:
                    work.wait()  # without a time limit, NCCL only orders the stream, and learns of no failure

        return Pending(wait)

    @contextlib.contextmanager
    def _waiting(self) -> Iterator[None]:
        """Wraps a call that may wait for peers. After `abort` it raises `PeerLost`, even if the call returns."""
        self._world.is_waiting = True
        try:
            with detecting_lost_peers():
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


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Returns the tensor's bytes, without a copy if it is contiguous. gloo and NCCL know only the common types."""
    return tensor.detach().resolve_conj().contiguous().view(-1).view(torch.uint8)


def _has_nccl() -> bool:
    return "nccl" in dist.get_backend_config()
