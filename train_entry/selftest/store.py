"""Measures a store, and checks that it returns what was written. This module imports no torch."""

import os
import time

from train_entry.errors import StorageError
from train_entry.selftest.results import Result
from train_entry.storage import Location

_MEGABYTES = 40
"""Enough for an upload in several parts, as a checkpoint's is."""


def measure_store(file: Location) -> dict[str, float]:
    """Writes the file, reads it back and removes it. Returns the megabytes a second of both."""
    content = os.urandom(_MEGABYTES * 10**6)
    started = time.perf_counter()
    file.write(content)
    written = time.perf_counter()
    found = b"".join(file.chunks())
    read = time.perf_counter()
    if found != content:
        raise StorageError(
            f"The store returned other bytes than were written to {file} ({len(found):,} for {len(content):,})."
        )
    file.remove()
    return {
        "write_mb_per_second": _MEGABYTES / (written - started),
        "read_mb_per_second": _MEGABYTES / (read - written),
    }


def store_result(speeds: list[dict[str, float]]) -> Result:
    """Returns the result for the machines that measured at the same time, with the figures of the slowest."""
    slowest = {name: min(each[name] for each in speeds) for name in speeds[0]}
    write, read = slowest.values()
    where = f", on the slowest of {len(speeds)} pods at once" if len(speeds) > 1 else ""
    return Result(detail=f"writes {write:,.0f} MB/s and reads {read:,.0f} MB/s{where}", figures=dict(slowest))
