"""Stand-ins for the parts of `torch.cuda` that call the CUDA runtime. The rest of that module is torch's own."""

import contextlib
import functools
import time
import types
import uuid

import torch
import torch.cuda.nccl

from tests.support.gpu import flash_attention
from tests.support.gpu.device import current_gpu


class Event:
    """A moment on the host's clock, since all work is done at once."""

    def __init__(self, enable_timing=False, **_):
        self._is_timed, self._time = enable_timing, None

    def record(self, stream=None):
        self._time = time.perf_counter()

    def wait(self, stream=None):
        pass

    def query(self):
        return True

    def synchronize(self):
        current_gpu().waits.append("synchronize")

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and self._time and end._time):
            raise ValueError("Both events must be created with enable_timing=True, and recorded.")
        return 1000 * (end._time - self._time)


class Stream(contextlib.nullcontext):
    """A stream that orders nothing, since all work is done at once."""

    def __init__(self, device=None, priority=0):
        super().__init__(self)
        self.device = _device(device)

    def record_event(self, event=None):
        event = event or Event()
        event.record(self)
        return event

    def wait_event(self, event):
        pass

    def wait_stream(self, stream):
        pass

    def is_capturing(self):
        return False

    query, synchronize = Event.query, Event.synchronize


class _AnyGenerator(type(torch.Generator)):
    def __instancecheck__(cls, value):
        return isinstance(value, torch._C.Generator)


class Generator(torch._C.Generator, metaclass=_AnyGenerator):
    """A host generator that claims the device that it was made for."""

    def __new__(cls, device="cpu"):
        generator = super().__new__(cls)
        generator._device = torch.device(device)
        return generator

    @property
    def device(self):
        return self._device


def _device(device):
    return current_gpu().resolve("cuda" if device is None else device)


def replacements(gpu):
    """Returns the attributes to replace, by the module that has them."""

    def properties(device=None):
        major, minor = gpu.capability
        return types.SimpleNamespace(
            name=gpu.name,
            total_memory=gpu.memory,
            major=major,
            minor=minor,
            multi_processor_count=132,
            memory_clock_rate=2619000,
            memory_bus_width=5120,
            uuid=uuid.UUID(int=_device(device).index),
        )

    def exchange_device(index):
        before = gpu.current_index() if index >= 0 else -1
        if index >= 0:
            gpu.set_index(index)
        return before

    def allocated(device=None):
        return gpu.allocated[_device(device).index]

    def peak(device=None):
        return gpu.peak[_device(device).index]

    def reset_peak(device=None):
        gpu.peak[_device(device).index] = allocated(device)

    def is_available():
        return gpu.visible_count() > 0

    stream_of = functools.cache(Stream)
    shared = {
        "is_available": is_available,
        "device_count": gpu.visible_count,
        "current_stream": lambda device=None: stream_of(_device(device)),
        "synchronize": lambda device=None: gpu.waits.append("synchronize"),
        "empty_cache": lambda: None,
        "memory_allocated": allocated,
        "memory_reserved": allocated,
        "max_memory_allocated": peak,
        "max_memory_reserved": peak,
        "reset_peak_memory_stats": reset_peak,
    }
    cuda = {
        "_initialized": True,
        "_exchange_device": exchange_device,
        "_maybe_exchange_device": exchange_device,
        "default_generators": gpu.generators,
        "get_device_properties": properties,
        "mem_get_info": lambda device=None: (gpu.memory - allocated(device), gpu.memory),
        "is_current_stream_capturing": lambda: False,
        "default_stream": shared["current_stream"],
        "stream": contextlib.nullcontext,
        "Stream": Stream,
        "Event": Event,
    }
    accelerator = {
        "current_accelerator": lambda check_available=False: torch.device("cuda") if is_available() else None,
        "current_device_index": gpu.current_index,
        "set_device_index": gpu.set_index,
    }
    return {
        torch: {"Generator": Generator},
        torch._C: {
            "_cuda_getDevice": gpu.current_index,
            "_cuda_setDevice": exchange_device,
            "_cudnn": types.SimpleNamespace(getVersionInt=lambda: 92000),
        },
        torch.cuda: shared | cuda,
        torch.cuda.random: {"device_count": gpu.visible_count},
        torch.accelerator: shared | accelerator,
        torch.cuda.nccl: {"version": lambda: (2, 29, 7)},
        torch.backends.cuda: {
            "is_built": lambda: True,
            "is_flash_attention_available": lambda: True,
            "can_use_flash_attention": flash_attention.can_use,
        },
        torch.version: {"cuda": "13.0"},
    }
