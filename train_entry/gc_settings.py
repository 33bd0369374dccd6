"""The garbage collector's settings, for the processes that podtrain owns."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Makes the garbage collector run less often, and skips its pass at exit.

    Imports make many lasting objects, which Python's defaults would search for cycles over and over.
    """
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
