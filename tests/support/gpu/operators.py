"""Runs torch's operators as a GPU would: it refuses tensors on different devices, and places the results."""

import contextlib
import functools
import threading

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.support.gpu import flash_attention
from tests.support.gpu.device import HOST, current_gpu, device_of, is_wrapper, mark_of, tensors_in

aten = torch.ops.aten

_FROM_PYTHON_DATA = (aten.lift_fresh, aten.lift_fresh_copy)
_TAKE_ANY_DEVICES = (aten.copy_, aten._foreach_copy_, aten.set_, aten.is_same_size)
_TAKE_HOST_INDICES = (aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_, aten._unsafe_index_put)
_TAKE_HOST_SCALARS = (
    *(aten.where, aten.fill, aten.fill_, aten.masked_fill, aten.masked_fill_, aten.index_fill, aten.index_fill_),
    *(aten.floor_divide, aten.rsub, *_TAKE_HOST_INDICES),
)
_KERNELS = {
    aten._flash_attention_forward.default: flash_attention.forward,
    aten._flash_attention_backward.default: flash_attention.backward,
    aten.histc.default: lambda values, *bins: aten.histc(values.double(), *bins).to(values.dtype),  # integers too
}


class _Caller(threading.local):
    """Where a new tensor goes if it is made from nothing. torch's C++ code asks for the host, since it sees no GPU."""

    device = None
    """The device of the call from Python that is under way. It is None inside the autograd engine."""
    last_device = HOST


caller = _Caller()


class OperatorMode(TorchDispatchMode):
    """Sees each operator below autograd, and so those of the backward pass too."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs, gpu = kwargs or {}, current_gpu()
        if gpu is None or "c10d" in func.namespace:
            return func(*args, **kwargs)
        inputs = tensors_in(*args, *kwargs.values())
        if any(map(is_wrapper, inputs)):
            return NotImplemented  # the class unwraps them, and calls the operator again
        with torch._C.DisableTorchFunction():
            return _run(gpu, func, inputs, args, kwargs)


def _run(gpu, func, inputs, args, kwargs):
    name = func.overloadpacket.__name__
    if name.startswith("_foreach") and len({device_of(each) for each in tensors_in(args[0])}) > 1:
        return _run_for_each(gpu, func, args, kwargs)
    if not inputs or func.overloadpacket in _FROM_PYTHON_DATA:
        is_guess = caller.device is None and torch._C._current_graph_task_id() != -1
        device = caller.last_device if is_guess else caller.device or HOST
    else:
        device, is_guess = _common_device(func, inputs, args)
    if kwargs.get("device") not in (None, HOST):
        device, is_guess = gpu.resolve(kwargs["device"]), False
        kwargs = kwargs | {"device": HOST} if device.type == "cuda" else kwargs
    if device.type not in ("cpu", "cuda"):
        return func(*args, **kwargs)
    caller.last_device = device

    if func.overloadpacket is aten.copy_:
        record_copy(gpu, device_of(args[1]), device, non_blocking=any(args[2:]))
    if device == HOST:
        result = func(*args, **kwargs)
    else:
        gpu.operators[name] += 1
        if _makes_host_wait(func, args, kwargs):
            gpu.waits.append("item" if func.overloadpacket is aten._local_scalar_dense else name)
        if func.namespace == "bitsandbytes":  # its CPU kernels stand in, and make tensors on their inputs' device
            args = [each.clone() if torch.is_tensor(each) else each for each in args]
        with _drawing_on(gpu, device) if _is_random(func) else contextlib.nullcontext():
            result = _KERNELS.get(func, func)(*args, **kwargs)
    if not func.is_view or func.overloadpacket in _FROM_PYTHON_DATA:
        for tensor in [] if func.overloadpacket is aten.set_ else tensors_in(result):
            gpu.place(tensor, device, is_guess)
    return result


def record_copy(gpu, source, target, non_blocking):
    """Counts a blocking copy to or from the host as a wait, since CUDA finishes the stream's work first."""
    if not non_blocking and {source.type, target.type} == {"cpu", "cuda"}:
        gpu.waits.append("copy to host" if target == HOST else "blocking copy to device")


def _run_for_each(gpu, func, args, kwargs):
    """Runs an operator on lists that span devices. torch then takes their tensors one by one."""
    results = []
    for index in range(len(args[0])):
        some = [each[index : index + 1] if isinstance(each, list) else each for each in args]
        results += _run(gpu, func, tensors_in(*some), some, kwargs) or []
    return results or None


def _common_device(func, inputs, args):
    """Returns the device that the operator runs on and whether that is a guess, or raises as torch does."""
    marks = [mark_of(tensor) for tensor in inputs]
    known = [(each, device_of(each)) for each, mark in zip(inputs, marks, strict=True) if not (mark and mark.is_guess)]
    packet = func.overloadpacket
    if len(known) < len(inputs) and all(device == HOST and not each.ndim for each, device in known):
        return next(mark.device for mark in marks if mark and mark.is_guess), True
    devices = {device for _, device in known}
    if len(devices) == 1 or packet in _TAKE_ANY_DEVICES or torch.device("meta") in devices:
        return known[0][1], False

    takes_scalars = torch.Tag.pointwise in func.tags or packet in _TAKE_HOST_SCALARS or "_foreach" in packet.__name__
    indices = tensors_in(args[1]) if packet in _TAKE_HOST_INDICES else []
    written = tensors_in(args[0]) if func._schema.is_mutable else []
    bound = {
        device
        for tensor, device in known
        if device != HOST
        or _is_among(tensor, written)
        or not (_is_among(tensor, indices) or (takes_scalars and not tensor.ndim))
    }
    if len(bound) > 1:
        names = " and ".join(sorted(map(str, bound), reverse=True))
        raise RuntimeError(f"Expected all tensors to be on the same device, but {func} got tensors on {names}.")
    return bound.pop(), False


def _is_among(tensor, tensors):
    return any(tensor is each for each in tensors)


def _makes_host_wait(func, args, kwargs):
    """Tells whether the operator's result, or its shape, depends on values that only the GPU has."""
    if func.overloadpacket in _TAKE_HOST_INDICES:
        has_mask = any(each.dtype == torch.bool and device_of(each) != HOST for each in tensors_in(args[1]))
        return has_mask and (func.overloadpacket is aten.index or args[2].numel() > 1)  # one value is a masked fill
    is_dynamic = torch.Tag.dynamic_output_shape in func.tags and kwargs.get("output_size") is None
    return is_dynamic or torch.Tag.data_dependent_output in func.tags


@functools.cache
def _is_random(func):
    return torch.Tag.nondeterministic_seeded in func.tags


@contextlib.contextmanager
def _drawing_on(gpu, device):
    """Lends the state of the GPU's own generator to the host's, which is the one that CPU kernels draw from."""
    own, hosts_state = gpu.generators[device.index], torch.default_generator.get_state()
    torch.default_generator.set_state(own.get_state())
    try:
        yield
    finally:
        own.set_state(torch.default_generator.get_state())
        torch.default_generator.set_state(hosts_state)
