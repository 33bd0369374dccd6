"""The total memory of a device. What is free at one moment would make a choice that does not repeat."""

import contextlib
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil
import torch

_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUPS = Path("/sys/fs/cgroup")


def total_memory(device: torch.device) -> int:
    """Returns the bytes of a GPU or, for the CPU, those of the host or of the container, whichever are fewer."""
    if device.type == "cuda":
        return int(torch.cuda.get_device_properties(device).total_memory)
    return min([psutil.virtual_memory().total, *_cgroup_limits()])


def _cgroup_limits() -> Iterator[int]:
    """Yields the memory limits of this process's cgroup and of those above it, in either version of cgroups."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = PurePosixPath(name.lstrip("/"))
            for folder in (group, *group.parents):
                file = _CGROUPS / controllers / folder / ("memory.limit_in_bytes" if controllers else "memory.max")
                with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max"
                    yield int(file.read_text())
