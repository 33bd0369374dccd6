"""Measures the memory of a command's processes together."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import psutil


def peak_of(process: psutil.Process) -> int:
    """Returns the process's highest resident memory so far, in bytes."""
    return _bytes(process, "status", "VmHWM")


def joint_peak(processes: Sequence[psutil.Process]) -> int:
    """Returns the bytes that the paused processes hold, each page once, if the largest of them were at its peak."""
    files: Counter[str] = Counter()
    for process in processes:
        files |= Counter({each.path: each.rss - each.anonymous for each in process.memory_maps()})
    # A page that a fork shares with its parent counts half in each.
    anonymous = sum(_bytes(process, "smaps_rollup", "Pss_Anon") for process in processes)
    largest = max(processes, key=peak_of)
    return files.total() + anonymous + peak_of(largest) - _bytes(largest, "status", "VmRSS")


def _bytes(process: psutil.Process, file: str, name: str) -> int:
    found = re.search(rf"{name}:\s+(\d+)", Path(f"/proc/{process.pid}/{file}").read_text())
    return int(found[1]) * 1024 if found else 0
