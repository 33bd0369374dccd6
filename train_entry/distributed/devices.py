"""Chooses, checks, times and seeds a process's device, and moves batches to it."""

import copy
import dataclasses
import random
import re
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import torch

from train_entry.errors import InputError, whole_text
from train_entry.randomness import seed_for


def choose_device(name: str | Mapping[str, str], local_rank: int, processes: int) -> torch.device:
    """Returns the device that batches go to. With a device map, that is its first entry."""
    if not isinstance(name, str):
        if processes > 1:
            raise InputError("train.device: a map of devices is for one process. Use cuda, which gives each its own.")
        first, *others = name.values()
        for other in reversed(others):  # each is checked, and the one chosen last stays CUDA's current device
            choose_device(other, 0, 1)
        return choose_device(first, 0, 1)
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() else "cpu"
    device = torch.device(name)
    if device.type == "cpu":
        return device
    if device.index is not None and processes > 1:
        raise InputError(
            f"train.device: {processes} processes cannot share {name}. Use cuda, which gives each its own."
        )
    index = local_rank if device.index is None else device.index
    if index >= torch.cuda.device_count():
        raise InputError(
            f"train.device: cuda:{index} is needed, and torch sees {torch.cuda.device_count()} GPUs here. "
            "Use fewer processes, or train.device: cpu."
        )
    torch.cuda.set_device(index)
    return torch.device("cuda", index)


def has_bf16(device: torch.device) -> bool:
    """Whether the device is a GPU that computes bf16 in hardware. Those before Ampere only emulate it."""
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def check_gpu_works(local_rank: int) -> None:
    """Raises `InputError`, with torch's reason, unless a kernel runs on this process's GPU."""
    try:
        torch.cuda.init()
        # A GPU that is too old for this build of torch fails only at its first kernel.
        torch.ones(1, device=torch.device("cuda", local_rank % torch.cuda.device_count())).item()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the first
        raise InputError(
            f"This pod was given GPUs, and torch {torch.__version__} cannot use them: {whole_text(error).rstrip('.')}. "
            "Use an image whose torch suits the node's GPU and driver, or set train.device: cpu."
        ) from None


def is_out_of_memory(error: BaseException) -> bool:
    """Whether an allocation failed, in torch's own allocators or inside CUDA, cuBLAS or NCCL."""
    said = re.search("out of memory|_ALLOC_FAILED|can't allocate memory", str(error))
    return isinstance(error, torch.OutOfMemoryError) or (isinstance(error, RuntimeError) and bool(said))


def is_device_fault(error: BaseException) -> bool:
    """Whether the GPU or its driver failed. A kernel's own assertion is a fault of the model or the data."""
    said = re.search(r"(CUDA|HIP)( driver)? error|uncorrectable|ncclUnhandledCudaError|CUDNN_STATUS_", str(error))
    return isinstance(error, RuntimeError) and bool(said) and "device-side assert" not in str(error)


class DeviceTimer:
    """Times the work on a device. A GPU works asynchronously, so it is timed with CUDA events."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._start = self._end = self._now()

    def stop(self) -> None:
        self._end = self._now()

    def seconds(self) -> float:
        """Returns the time up to `stop`, after waiting for the device to get there."""
        if self._device.type != "cuda":
            return float(self._end - self._start)
        self._end.synchronize()
        return float(self._start.elapsed_time(self._end)) / 1000

    def _now(self) -> Any:
        if self._device.type != "cuda":
            return time.perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(torch.cuda.current_stream(self._device))
        return event


def seed_generators(device: torch.device, *purpose: int | str, exact: bool = False) -> None:
    """Seeds torch's generators from what the numbers are for, such as (seed, "dropout", step, micro-batch).

    With `exact`, it seeds the global generators of Python and NumPy too.
    """
    seed = seed_for(*purpose)
    if exact:
        random.seed(seed)
        np.random.seed(divmod(seed, 2**32))
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.manual_seed_all(seed)


def to_device(value: Any, device: torch.device) -> Any:
    """Returns `value` with all its tensors on the device. A copy to a GPU does not block."""
    return map_tensors(value, lambda tensor: tensor.to(device, non_blocking=device.type != "cpu"))


def map_tensors(value: Any, change: Callable[[torch.Tensor], torch.Tensor]) -> Any:
    """Returns `value` with `change` applied to each tensor, through dicts, lists, tuples and dataclasses."""
    if isinstance(value, torch.Tensor):
        return change(value)
    if isinstance(value, dict):
        changed = copy.copy(value)
        for key, item in value.items():
            changed[key] = map_tensors(item, change)
        return changed
    if isinstance(value, list | tuple):
        items = [map_tensors(item, change) for item in value]
        return type(value)(*items) if hasattr(value, "_fields") else type(value)(items)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        fields = {field.name: map_tensors(getattr(value, field.name), change) for field in dataclasses.fields(value)}
        return dataclasses.replace(value, **fields)
    return value
