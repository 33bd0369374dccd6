"""The garbage collector's settings, for the processes that podtrain owns."""

import atexit
import gc


def collect_garbage_rarely() -> None:
    """Imports make many lasting objects. Python's defaults search them for cycles over and over, and at the exit."""
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
