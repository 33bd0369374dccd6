"""Threads that work beside the loop, and the cores that torch uses."""

import contextlib
import ctypes
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import torch


def background_pool(threads: int, name: str) -> ThreadPoolExecutor:
    """Returns a thread pool in which each torch operation uses one core.

    Otherwise each would get an OpenMP team of its own. Once OpenMP has more threads than cores, even idle ones, the
    loop's team sleeps between operations, and waking it can cost a fifth of a step.
    """
    return ThreadPoolExecutor(threads, name, initializer=_use_one_core)


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    """Has each torch operation in the block use one core."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        yield
    finally:
        torch.set_num_threads(before)


def _use_one_core() -> None:
    torch.get_num_threads()  # a thread's first call sets its limit to the process's, so it must come before ours
    # Unlike torch.set_num_threads, this changes nothing for other threads. Some builds of torch have no OpenMP.
    if limit := getattr(ctypes.CDLL(torch._C.__file__), "omp_set_num_threads", None):
        limit(1)
