"""Makes tensors answer as those on a GPU do: their device, their moves, and what NumPy may take."""

import contextlib

import torch
from torch import Tensor
from torch._C import DisableTorchFunction, TensorBase
from torch.overrides import TorchFunctionMode, redispatch_function
from torch.utils._device import _device_constructors

from tests.support.gpu.device import HOST, current_gpu, device_of, is_on_gpu, is_wrapper, mark_of, tensors_in
from tests.support.gpu.operators import caller, record_copy

_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_CONVERSIONS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_FACTORIES = {*_device_constructors(), torch.from_numpy, torch.frombuffer}
_CPU_AUTOCAST = torch._C.DispatchKeySet(torch._C.DispatchKey.AutocastCPU)
_STORAGE = torch._C.StorageBase


class FunctionMode(TorchFunctionMode):
    """Sees each call from Python, and tells the operators below it on which device the caller wants new tensors."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        kwargs, gpu = kwargs or {}, current_gpu()
        if gpu is None or getattr(func, "__name__", None) == "__get__":
            return func(*args, **kwargs)
        if func in _BACKWARD_PASSES:
            with self, _calling_on(None):  # hooks, recomputation and custom functions then run under this mode
                return redispatch_function(func, types, args, kwargs)
        if kwargs.get("pin_memory"):
            return _pin_memory(self.__torch_function__(func, types, args, kwargs | {"pin_memory": False}))

        inputs = [] if func in _FACTORIES else tensors_in(*args, *kwargs.values())
        devices = (device_of(each) for each in inputs if not is_wrapper(each))
        device = next((each for each in devices if each.type == "cuda"), HOST)
        asked = None if kwargs.get("device") is None else gpu.resolve(kwargs["device"])
        if asked and asked.type not in ("cpu", "cuda"):
            return func(*args, **kwargs)
        if func in _CONVERSIONS:
            return _convert(func, args, kwargs, asked or device_of(args[0]) if torch.is_tensor(args[0]) else asked)
        device = asked or device
        if (generator := kwargs.get("generator")) and generator.device.type != device.type:
            raise RuntimeError(f"Expected a '{device.type}' device type for generator but found '{generator.device}'")
        autocast = contextlib.nullcontext() if device == HOST else torch._C._ExcludeDispatchKeyGuard(_CPU_AUTOCAST)
        with _calling_on(device), autocast:
            result = func(*args, **kwargs | {"device": HOST} if asked else kwargs)
        return gpu.place(result, asked) if asked and torch.is_tensor(result) else result


@contextlib.contextmanager
def _calling_on(device):
    before, caller.device = caller.device, device
    try:
        yield
    finally:
        caller.device = before


def _convert(func, args, kwargs, device):
    """Makes a tensor from data on the host, and then copies it, as torch does."""
    others = {key: value for key, value in kwargs.items() if key not in ("device", "requires_grad")}
    with _calling_on(HOST):
        tensor = func(*args, **others)
    tensor = tensor.to(device) if device else tensor
    return tensor.requires_grad_() if kwargs.get("requires_grad") else tensor


class _Move(torch.autograd.Function):
    """A copy to another device, whose gradient goes back to the first."""

    @staticmethod
    def forward(context, tensor, device, options):
        context.source = device_of(tensor), tensor.dtype
        record_copy(current_gpu(), context.source[0], device, options["non_blocking"])
        return current_gpu().place(torch.ops.aten._to_copy(tensor, device=device, **options), device)

    @staticmethod
    def backward(context, gradient):
        return gradient.to(*context.source), None, None


def _to(tensor, *args, copy=False, **kwargs):
    if args and torch.is_tensor(args[0]):
        args = device_of(args[0]), args[0].dtype, *args[1:]
    if args and type(args[0]) is int:
        args = torch.device("cuda", args[0]), *args[1:]
    with DisableTorchFunction():
        device, dtype, non_blocking, memory_format = torch._C._nn._parse_to(*args, **kwargs)
        source = device_of(tensor)
        device = source if device is None else current_gpu().resolve(device)
        options = {"dtype": dtype, "non_blocking": non_blocking, "memory_format": memory_format}
        if device == source:
            return TensorBase.to(tensor, copy=copy, **options)
        if "meta" in (source.type, device.type):
            return TensorBase.to(tensor, HOST if device.type == "cuda" else device, **options)
        return _Move.apply(tensor, device, options)


def _numpy(tensor, *, force=False):
    if is_on_gpu(tensor) and not force:
        raise TypeError(f"can't convert {tensor.device} device type tensor to numpy. Use Tensor.cpu() first.")
    tensor = tensor.cpu()
    with DisableTorchFunction():
        return TensorBase.numpy(tensor, force=force)


def _tolist(tensor):
    tensor = tensor.detach().cpu()
    with DisableTorchFunction():
        return TensorBase.tolist(tensor)


def _pin_memory(tensor):
    if is_on_gpu(tensor):
        raise RuntimeError("cannot pin a CUDA tensor: only dense CPU tensors can be pinned")
    pinned = tensor.clone()
    pinned.untyped_storage().is_page_locked = True
    return pinned


def _get_gradient(tensor):
    with DisableTorchFunction():
        return _checked_gradient(tensor, TensorBase.grad.__get__(tensor))


def _set_gradient(tensor, gradient):
    with DisableTorchFunction():
        TensorBase.grad.__set__(tensor, _checked_gradient(tensor, gradient))


def _checked_gradient(tensor, gradient):
    if gradient is not None:
        if (mark := mark_of(gradient)) and mark.is_guess:
            current_gpu().place(gradient, tensor.device)
        if gradient.device != tensor.device:
            raise RuntimeError(f"A tensor on {tensor.device} got an invalid gradient, which is on {gradient.device}.")
    return gradient


def _make_wrapper_subclass(cls, *args, device=HOST, **kwargs):
    """Makes the wrapper on the host, since autograd would abort the process on a tensor that is really on CUDA."""
    device = current_gpu().resolve(device or HOST)
    with DisableTorchFunction():
        wrapper = TensorBase._make_wrapper_subclass(
            cls, *args, device=device if device.type == "meta" else HOST, **kwargs
        )
    return wrapper if hasattr(cls, "__tensor_flatten__") else current_gpu().place(wrapper, device)


def _clone_storage(storage):
    """Keeps the device, for `copy.deepcopy`."""
    copy = torch.UntypedStorage(storage.nbytes(), device=storage.device)
    if mark := getattr(storage, "mark", None):
        with torch._C._DisableTorchDispatch():
            current_gpu().place(torch.empty(0, dtype=torch.uint8).set_(copy), mark.device)
    return copy.copy_(storage)


def _resize_storage(storage, size):
    if mark := getattr(storage, "mark", None):
        mark.resize(size)
    return _STORAGE.resize_(storage, size)


REPLACEMENTS = {
    Tensor: {
        "device": property(device_of),
        "is_cuda": property(is_on_gpu),
        "is_cpu": property(lambda tensor: device_of(tensor) == HOST),
        "get_device": lambda tensor: tensor.device.index if tensor.is_cuda else -1,
        "grad": property(_get_gradient, _set_gradient, lambda tensor: _set_gradient(tensor, None)),
        "to": _to,
        "cpu": lambda tensor, **options: tensor.to(HOST, **options),
        "cuda": lambda tensor, device=None, **options: tensor.to("cuda" if device is None else device, **options),
        "type_as": lambda tensor, other: tensor.to(other),
        "numpy": _numpy,
        "tolist": _tolist,
        "pin_memory": _pin_memory,
        "is_pinned": lambda tensor: hasattr(tensor.untyped_storage(), "is_page_locked"),
        "record_stream": lambda tensor, stream: None,
        "_make_wrapper_subclass": staticmethod(_make_wrapper_subclass),
    },
    torch.UntypedStorage: {"clone": _clone_storage, "resize_": _resize_storage},
}
