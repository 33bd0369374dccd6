"""The memory of a device. A choice that changes the results must follow the total, which alone is always the same."""

import contextlib
import resource
import sys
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
    return min([psutil.virtual_memory().total, *(limit for _, limit in _limited_cgroups())])


def free_memory(device: torch.device) -> int:
    """Returns the bytes of `total_memory` that no process holds now. The host's cache of files counts as free."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    return min([psutil.virtual_memory().available, *(limit - _held_by(group) for group, limit in _limited_cgroups())])


def freed_memory(device: torch.device) -> int:
    """Returns the bytes by which this process now holds less than at its peak."""
    if device.type == "cuda":
        return torch.cuda.max_memory_reserved(device) - torch.cuda.memory_reserved(device)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    return max(0, peak - psutil.Process().memory_info().rss)


def _limited_cgroups() -> Iterator[tuple[Path, int]]:
    """Yields the folder and memory limit of this process's cgroup and of those above it, in either version."""
    for line in _MEMBERSHIP.read_text().splitlines() if _MEMBERSHIP.exists() else ():
        _, controllers, name = line.split(":", 2)
        if controllers in ("", "memory"):
            group = PurePosixPath(name.lstrip("/"))
            for folder in (_CGROUPS / controllers / each for each in (group, *group.parents)):
                file = folder / ("memory.limit_in_bytes" if controllers else "memory.max")
                with contextlib.suppress(OSError, ValueError):  # a group without a limit says "max"
                    yield folder, int(file.read_text())


def _held_by(group: Path) -> int:
    """Returns a cgroup's bytes that the kernel cannot take back, or 0 if it does not tell."""
    with contextlib.suppress(OSError):
        lines = map(str.split, (group / "memory.stat").read_text().splitlines())
        sizes = {name: int(size) for name, size in lines}
        names = ("total_rss", "total_shmem") if "total_rss" in sizes else ("anon", "shmem")
        return sum(sizes.get(name, 0) for name in names)
    return 0
