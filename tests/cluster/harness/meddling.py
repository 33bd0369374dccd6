"""The `sitecustomize` of pods that run a `Drill`. It can hold ranks at their start, and acts before each step.

Slow steps keep a short run alive through any number of faults, on a machine of any speed, and cost no CPU.
"""

import os
import time

if "LOCAL_RANK" in os.environ:
    from train_entry.storage import Location
    from train_entry.supervision.control import WorkerChannel

    _orders = Location(os.environ["DRILL_ORDERS"])
    while (_orders / "hold").exists():
        time.sleep(1)

    _stop_requested = WorkerChannel.stop_requested
    _hurried = False

    def _meddle(channel: WorkerChannel) -> bool:
        global _hurried
        if "DRILL_CRASH" in os.environ:
            raise RuntimeError(os.environ["DRILL_CRASH"])
        _hurried = _hurried or (_orders / "hurry").exists()
        time.sleep(0 if _hurried else 0.25)
        return _stop_requested(channel)

    WorkerChannel.stop_requested = _meddle
