"""A stand-in for NCCL on the simulated GPU. It moves the bytes over gloo, and refuses what `ProcessGroupNCCL` refuses.

It follows torch's ProcessGroupNCCL.cpp and cuda/nccl.cpp, and NCCL's init.cc and group.cc:

- A communicator is made by its first call, and runs its calls in order. A result arrives only with a wait.
- A wait without a time limit stands for one of the stream. It raises nothing, and a failed call leaves NaN.
- A wait with a time limit is one of the host. It raises a peer's loss, but returns as usual after an abort.
- Where the real one would hang or mix up values, this one raises `NcclWouldHang`.

The GPU's `operators` count each call as "nccl.all_reduce" and so on, and each wait of the stream as "nccl.stream_wait".
Its `waits` get "collective" for each wait of the host.
"""

import contextlib
import functools
import os
import types
from concurrent import futures
from datetime import timedelta
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed import distributed_c10d

from tests.support.gpu.device import current_gpu, is_on_gpu, tensors_in

ABORT_SECONDS = 20
"""How long an abort waits for the calls of other communicators, before it counts as hanging."""

_CONNECTING = timedelta(seconds=60)
_SIGNATURE_BYTES = 128
_REDUCIBLE = {torch.int8, torch.uint8, torch.int32, torch.int64, torch.bool}
_REDUCIBLE |= {torch.float16, torch.bfloat16, torch.float32, torch.float64}
_MOVABLE = _REDUCIBLE | {torch.float8_e5m2, torch.float8_e4m3fn, torch.float8_e5m2fnuz, torch.float8_e4m3fnuz}
_NOT_COVERED = ["allgather", "alltoall", "gather", "scatter", "reduce", "reduce_scatter", "recv_anysource"]

_backends = []
"""Those that are not shut down. torch keeps only their C++ halves alive."""


class NcclWouldHang(AssertionError):
    """A misuse that NCCL itself does not report."""


@contextlib.contextmanager
def simulated_nccl():
    """Makes `nccl` a backend of `torch.distributed`, and sends it the calls whose tensors are on the simulated GPU."""
    covered = ["allreduce", "broadcast", "all_gather_single", "reduce_scatter_single", "all_to_all_single"]
    methods = {name: _routed(name) for name in [*covered, "send", "recv", *_NOT_COVERED]}
    methods |= {name: _with_backend(name) for name in ("abort", "shutdown")}
    with (
        mock.patch.multiple(dist.ProcessGroup, **methods),
        mock.patch.multiple(distributed_c10d, create=True, _NCCL_AVAILABLE=True, ProcessGroupNCCL=_Backend),
        mock.patch.object(dist, "ProcessGroupNCCL", _Backend, create=True),
    ):
        yield


def _backend_of(group):
    with contextlib.suppress(RuntimeError):  # a group may have no backend for CUDA
        if isinstance(backend := group._get_backend(torch.device("cuda")), _Backend):
            return backend.calls
    return None


def _routed(name):
    original = getattr(dist.ProcessGroup, name)

    def method(group, *arguments, **keywords):
        if not (any(map(is_on_gpu, tensors_in(*arguments))) and (calls := _backend_of(group))):
            return original(group, *arguments, **keywords)
        if name in _NOT_COVERED:
            raise NotImplementedError(f"NCCL's stand-in has no {name}.")
        return getattr(calls, name)(*arguments, **keywords)

    return method


class _Backend(dist.ProcessGroupGloo):
    """What torch takes for a `ProcessGroupNCCL`. It must be a backend in C++, and so is an unused one of gloo."""

    class Options:
        def __init__(self):
            self.config = types.SimpleNamespace(blocking=1)
            self._timeout = timedelta(minutes=10)

    def __init__(self, store, rank, size, options):
        super().__init__(dist.HashStore(), 0, 1)
        self.calls = _Calls(store, rank, size, bool(options.config.blocking))
        _backends.append(self)

    def _group_start(self):
        """Does nothing for aborts, since NCCL's groups hold for one thread and torch aborts in a new one."""

    _group_end = _group_start


def _with_backend(name):
    original = getattr(dist.ProcessGroup, name)

    def method(group):
        if calls := _backend_of(group):
            getattr(calls, name)()
        original(group)

    return method


class _Calls:
    """The methods of one process group, with torch's checks of their arguments."""

    def __init__(self, store, rank, size, is_blocking):
        self.communicators = {}
        self._store, self._rank, self._size, self._is_blocking = store, rank, size, is_blocking

    def allreduce(self, tensors, options):
        (tensor,) = tensors
        _check(tensor, dtypes=_REDUCIBLE)
        return self._start(f"all_reduce {options.reduceOp.op}", tensor, tensor, functools.partial(_reduce, options))

    def reduce_scatter_single(self, part, whole, options):
        _check(part, whole, dtypes=_REDUCIBLE)
        _require(
            whole.numel() == part.numel() * self._size, "input tensor must be the same size as output * world_size"
        )

        def run(gloo, values):
            return _reduce(options, gloo, values).view(self._size, -1)[self._rank]

        return self._start(f"reduce_scatter {options.reduceOp.op}", part, whole, run)

    def broadcast(self, tensors, options):
        (tensor,) = tensors
        _check(tensor)
        return self._start(f"broadcast {options.rootRank}", tensor, tensor, functools.partial(_copy, options.rootRank))

    def all_gather_single(self, whole, part, options):
        _check(whole, part)
        _require(whole.numel() == part.numel() * self._size, "output size must be equal to world_size times input size")
        return self._start("all_gather", whole, part, _gather)

    def all_to_all_single(self, received, sent, received_sizes, sent_sizes, options):
        _check(received, sent)
        for tensor, sizes in (received, received_sizes), (sent, sent_sizes):
            _require(sizes or len(tensor) % self._size == 0, "Tensor's dim 0 does not divide equally across group size")
            _require(not sizes or (len(sizes), sum(sizes)) == (self._size, len(tensor)), "Split sizes don't match")
        if len({*received_sizes, *sent_sizes}) > 1 or received.numel() != sent.numel():
            raise NotImplementedError("NCCL's stand-in has no all-to-all with parts of several sizes.")
        # torch polls after the sends and receives that sizes lead to, but accepts only success from `ncclAlltoAll`.
        # A group of one copies at once, and so succeeds.
        if not (received_sizes or sent_sizes or self._is_blocking or self._size == 1):
            raise RuntimeError("NCCL Error 7: NCCL operation in progress")

        def run(gloo, values):
            return _gather(gloo, values).view(self._size, self._size, -1)[:, self._rank]

        return self._start("all_to_all", received, sent, run)

    def send(self, tensors, peer, tag):
        return self._transfer(*tensors, self._rank, peer)

    def recv(self, tensors, peer, tag):
        return self._transfer(*tensors, peer, self._rank)

    def abort(self):
        """Stops this group's calls. Freeing its memory then waits for the whole GPU, and so for other groups' calls."""
        own = list(self.communicators.values())
        for communicator in own:
            communicator.abort()
        running = [each.last for backend in _backends for each in list(backend.calls.communicators.values())]
        if own and futures.wait(filter(None, running), ABORT_SECONDS).not_done:
            raise NcclWouldHang("An abort waits for the kernel of a communicator that nobody aborts.")

    def shutdown(self):
        for communicator in self.communicators.values():
            communicator.stream.shutdown(wait=False)
        _backends[:] = [backend for backend in _backends if backend.calls is not self]

    def _transfer(self, tensor, sender, receiver):
        """Sends or receives, on a communicator of the two ranks alone."""
        _check(tensor)
        pair = sorted([sender, receiver])
        run = functools.partial(_copy, pair.index(sender))
        return self._start(f"send {sender}", tensor if self._rank == receiver else None, tensor, run, pair)

    def _start(self, call, output, values, run, members=None):
        key = f"{members} of NCCL"
        if key not in self.communicators:
            rank, size = (members.index(self._rank), 2) if members else (self._rank, self._size)
            self.communicators[key] = _Communicator(dist.PrefixStore(key, self._store), rank, size, values.device)
        current_gpu().operators[f"nccl.{call.split()[0]}"] += 1
        return self.communicators[key].start(f"{call} of {values.numel()} {values.dtype}", output, values, run)


class _Communicator:
    """Connects the ranks' GPUs, and runs their calls one after the other in a thread that stands for its stream."""

    def __init__(self, store, rank, size, device):
        self.stream = futures.ThreadPoolExecutor(1)
        self.last = self.error = None
        self.is_aborted = False
        self.undelivered = []
        self._device = device
        try:
            self._gloo = dist.ProcessGroupGloo(store, rank, size, _CONNECTING)
            self._gloo._set_default_timeout(timedelta(minutes=10))
            node = dist.get_rank() - int(os.environ.get("LOCAL_RANK", dist.get_rank()))
            with _on_the_host():
                gpus = self._gather_texts(f"{node} {device} {os.environ.get('CUDA_VISIBLE_DEVICES')}")
        except RuntimeError as error:
            raise _remote_error() from error
        if len(set(gpus)) < size:
            raise dist.DistBackendError("NCCL error: ncclInvalidUsage. Duplicate GPU detected")

    def start(self, signature, output, values, run):
        if self.is_aborted:
            raise dist.DistBackendError("NCCL communicator was aborted")
        if values.device != self._device:
            raise NcclWouldHang(f"A tensor on {values.device} needs another communicator than that of {self._device}.")
        with _on_the_host():
            self.last = self.stream.submit(self._run, signature, run, values.detach().flatten().clone())
        self.undelivered.append(_Work(self, self.last, output))
        return self.undelivered[-1]

    def abort(self):
        self.is_aborted = True
        with _on_the_host():
            for peer in set(range(self._gloo.size())) - {self._gloo.rank()}:
                with contextlib.suppress(RuntimeError):  # gloo closes all connections when a receive times out
                    self._gloo.recv([torch.empty(1)], peer, 1).wait(timedelta(milliseconds=1))

    def _run(self, signature, run, values):
        try:
            with _on_the_host():
                if len(set(signatures := self._gather_texts(signature))) > 1:
                    raise NcclWouldHang(f"The ranks make different calls: {signatures}.")
                return [run(self._gloo, values)]
        except RuntimeError:
            self.error = _remote_error()
            return []

    def _gather_texts(self, text):
        own = torch.frombuffer(bytearray(text.encode().ljust(_SIGNATURE_BYTES)), dtype=torch.uint8)
        return [bytes(torch._C.TensorBase.tolist(row)).decode().strip() for row in _gather(self._gloo, own)]


class _Work:
    """A call that has been started. Like torch's, it keeps its output alive."""

    def __init__(self, communicator, result, output):
        self._communicator, self._result, self._output = communicator, result, output

    def wait(self, timeout=None):
        communicator, gpu = self._communicator, current_gpu()
        if timeout:
            gpu.waits.append("collective")
        else:
            gpu.operators["nccl.stream_wait"] += 1
        if futures.wait([self._result], timeout and timeout.total_seconds()).not_done:
            communicator.abort()
            raise dist.DistBackendError(f"WorkNCCL ran for {timeout} before timing out.")
        while self in communicator.undelivered:
            communicator.undelivered.pop(0).deliver()
        if timeout and communicator.error and not communicator.is_aborted:
            raise communicator.error
        return True

    def deliver(self):
        results = self._result.result()
        with _on_the_host():
            if self._output is not None:
                target = _bytes(self._output.detach().view(-1))
                target.copy_(_bytes(results.pop().flatten()) if results else torch.tensor(255))


@contextlib.contextmanager
def _on_the_host():
    """Gives torch the tensors as what they are, with no simulation between."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        yield


def _check(*tensors, dtypes=_MOVABLE):
    for tensor in tensors:
        _require(is_on_gpu(tensor) and not tensor.is_sparse, "Tensors must be CUDA and dense")
        _require(tensor.is_contiguous(), "Tensors must be contiguous")
        if tensor.device != tensors[0].device:
            raise NcclWouldHang(f"A call has tensors on {tensors[0].device} and on {tensor.device}.")
        if tensor.dtype != tensors[0].dtype:
            raise TypeError("output tensor must have the same type as input tensor")
        if tensor.dtype not in dtypes:
            raise TypeError(f"Input tensor data type is not supported for NCCL process group: {tensor.dtype}")


def _require(condition, message):
    if not condition:
        raise ValueError(message)


def _remote_error():
    return dist.DistBackendError("NCCL error: remote process exited or there was a network error. ncclRemoteError")


def _bytes(values):
    return values.contiguous().view(torch.uint8)


def _reduce(options, gloo, values):
    gloo.allreduce(values, options.reduceOp).wait()
    return values


def _copy(root, gloo, values):
    gloo.broadcast(_bytes(values), root).wait()
    return values


def _gather(gloo, values):
    """Returns the bytes of each rank's values, (ranks, bytes)."""
    rows = torch.empty(gloo.size(), values.nbytes, dtype=torch.uint8)
    gloo.allgather([list(rows)], [_bytes(values)]).wait()
    return rows
