"""The state of the simulated GPUs, and the marks that say which of them holds a tensor.

A tensor's values always lie in host memory. The mark is on its storage, so views and `.data` share it.
"""

import collections
import dataclasses
import os
import threading

import torch

HOST = torch.device("cpu")


@dataclasses.dataclass
class SimulatedGpu:
    """The GPUs of a machine, and what this process has done on them."""

    count: int = 2
    memory: int = 80 * 2**30
    capability: tuple[int, int] = (9, 0)
    name: str = "Simulated GPU"

    def __post_init__(self):
        self.capability = tuple(self.capability)
        self.waits = []
        """What the host has waited for, in order: "item", "copy to host", "synchronize" and so on."""
        self.operators = collections.Counter()
        """How often each of torch's operators has run on a GPU, by a name such as "mm"."""
        self.allocated, self.peak = collections.Counter(), collections.Counter()
        """The bytes of live tensors, by the GPU's index. Nothing is refused for lack of memory."""
        self.generators = tuple(torch._C.Generator() for _ in range(self.count))
        self._thread = threading.local()

    def visible_count(self):
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        if visible is None:
            return self.count
        return sum(index.strip() in map(str, range(self.count)) for index in visible.split(","))

    def current_index(self):
        """Returns this thread's current device. As in CUDA, a new thread starts on the first."""
        return getattr(self._thread, "index", 0)

    def set_index(self, index):
        self._thread.index = self.resolve(index).index

    def resolve(self, device):
        """Returns the device with its index, if it is a GPU that exists. Another kind is returned as it is."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if device.type != "cuda":
            return HOST if device.type == "cpu" else device
        index = self.current_index() if device.index is None else device.index
        if index >= self.visible_count():
            raise RuntimeError("CUDA error: invalid device ordinal")
        return torch.device("cuda", index)

    def place(self, tensor, device, is_guess=False):
        """Marks the tensor's storage as lying on `device`, and returns the tensor."""
        storage = _storage_of(tensor)
        mark = getattr(storage, "mark", None)
        if mark is None or (mark.device, mark.is_guess) != (device, is_guess):
            storage.mark = Mark(self, device, is_guess) if device != HOST or is_guess else None
        if storage.mark:
            storage.mark.resize(storage.nbytes())
        return tensor


class Mark:
    """Says where a storage lies, and counts its bytes as allocated for as long as it lives."""

    def __init__(self, gpu, device, is_guess):
        self.gpu, self.device, self._size = gpu, device, 0
        self.is_guess = is_guess
        """Whether a derivative in C++ made the tensor from nothing, so that its device cannot be known."""

    def resize(self, size):
        gpu, index = self.gpu, self.device.index
        gpu.allocated[index] += size - self._size
        gpu.peak[index] = max(gpu.peak[index], gpu.allocated[index])
        self._size = size

    def __del__(self):
        self.gpu.allocated[self.device.index] -= self._size


running: list[SimulatedGpu] = []
"""The simulation that is on, if one is."""


def current_gpu():
    """Returns this process's `SimulatedGpu`, or None."""
    return running[-1] if running else None


def mark_of(tensor):
    return getattr(_storage_of(tensor), "mark", None)


def device_of(tensor):
    """Returns the device that the tensor claims to be on."""
    if mark := mark_of(tensor):
        return mark.device
    with torch._C.DisableTorchFunction():
        return torch._C.TensorBase.device.__get__(tensor)


def is_on_gpu(tensor):
    return device_of(tensor).type == "cuda"


def is_wrapper(tensor):
    """Tells whether the tensor's class runs the operators itself, as DTensor does."""
    return type(tensor).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__


def tensors_in(*arguments):
    """Returns the tensors among the arguments, and in those that are lists."""
    found = []
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            found.append(argument)
        elif isinstance(argument, list | tuple):
            found += tensors_in(*argument)
    return found


def _storage_of(tensor):
    with torch._C.DisableTorchFunction():
        if hasattr(type(tensor), "__tensor_flatten__"):
            return _storage_of(getattr(tensor, tensor.__tensor_flatten__()[0][0]))
        if tensor.is_sparse:
            with torch._C._DisableTorchDispatch():
                tensor = tensor._values()
        return tensor.untyped_storage()
