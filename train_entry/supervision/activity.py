"""Tells a process that is busy from one that hangs, for work that has no steps to count."""

import contextlib
import time

import psutil

_WINDOW_SECONDS = 2
# A process that only waits stays far below both, background threads and all.
_BUSY_CPU_SHARE = 0.03
_BUSY_BYTES_PER_SECOND = 100_000


class ActivityMonitor:
    """Watches the CPU time and the reads and writes of processes, their children included."""

    def __init__(self) -> None:
        self._sampled = self._last_active = time.monotonic()
        self._usage: dict[int, tuple[float, int]] = {}

    def last_active(self, pids: list[int]) -> float:
        """Returns when any of the processes was last seen to work, by the monotonic clock."""
        now = time.monotonic()
        if (elapsed := now - self._sampled) >= _WINDOW_SECONDS:
            before, self._usage, self._sampled = self._usage, _usage(pids), now
            for pid, (cpu_seconds, moved_bytes) in self._usage.items():
                earlier_seconds, earlier_bytes = before.get(pid, (0, 0))
                if (
                    cpu_seconds - earlier_seconds > _BUSY_CPU_SHARE * elapsed
                    or moved_bytes - earlier_bytes > _BUSY_BYTES_PER_SECOND * elapsed
                ):
                    self._last_active = now
        return self._last_active


def _usage(pids: list[int]) -> dict[int, tuple[float, int]]:
    """Returns the CPU seconds that each process has used, and the bytes that it has read and written."""
    usage = {}
    for pid in pids:
        with contextlib.suppress(psutil.Error):
            parent = psutil.Process(pid)
            for process in (parent, *parent.children(recursive=True)):
                times, moved_bytes = process.cpu_times(), 0
                if psutil.LINUX:
                    with contextlib.suppress(psutil.Error):  # a sandboxed kernel may not count them
                        counters = process.io_counters()
                        moved_bytes = counters.read_chars + counters.write_chars
                usage[process.pid] = times.user + times.system, moved_bytes
    return usage
