"""The garbage collector's settings, for the processes that podtrain owns, and the return of freed memory."""

import atexit
import contextlib
import ctypes
import gc
import sys
from collections.abc import Iterator

_THRESHOLD = 100_000


def collect_garbage_rarely() -> None:
    """Makes the garbage collector run less often, and skips its pass at exit.

    Imports make many lasting objects, which Python's defaults would search for cycles over and over.
    """
    gc.set_threshold(_THRESHOLD)
    atexit.register(gc.freeze)


@contextlib.contextmanager
def importing_torch() -> Iterator[None]:
    """Keeps the collector away from all that the block makes, which saves a seventh of the libraries' imports.

    It does nothing in a user's process, or where torch is in use already, whose tensors may yet become garbage.
    """
    if gc.get_threshold()[0] != _THRESHOLD or "torch" in sys.modules:
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def release_freed_memory() -> None:
    """Has glibc give back the pages that it keeps for later allocations. Other C libraries have no such call."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
