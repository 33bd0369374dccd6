"""Cuts a step into micro-batches that fit a device, and sizes validation's batches. This module imports no torch."""

import bisect
import math

from train_entry.data.loads import Load, PlanLoads
from train_entry.models.memory.footprint import GIB, Footprint

# The rest is for the allocator's fragments, and for what else runs there.
_USABLE_SHARE = 0.9
# A micro-batch that takes less of the memory is within the estimate's error, so a finer cut would gain nothing.
_NEGLIGIBLE_SHARE = 0.02
_LEAST_INFERENCE_BYTES = 2 * GIB


def fitting_micro_batches(footprint: Footprint, loads: PlanLoads, memory: float, least: int, processes: int) -> int:
    """Returns the fewest micro-batches with which every step fits in `memory`, or else those that come nearest.

    That is `least`, a greater multiple of `processes`, or one micro-batch for each example.
    """
    without_tokens = footprint.on_device(loads.bound(least).at_most(0))
    allowed = max(_USABLE_SHARE * memory, without_tokens + _NEGLIGIBLE_SHARE * memory)
    # The bound spares most runs the look at their batches.
    if least >= loads.largest_batch or footprint.on_device(loads.bound(least)) <= allowed:
        return least
    allowed = max(allowed, footprint.on_device(loads.heaviest(loads.largest_batch)))
    multiples = range(processes * (least // processes + 1), loads.largest_batch, processes)
    counts = [least, *multiples, loads.largest_batch]
    first_fit = bisect.bisect_left(counts, True, key=lambda each: footprint.on_device(loads.heaviest(each)) <= allowed)
    return counts[first_fit]


def token_budget(footprint: Footprint, usual: Load) -> int:
    """Returns the tokens of a pass without gradients that takes no more memory than training on `usual` does.

    Neither the device's size nor the process count plays a part, so they cannot change a score.
    """
    allowed = max(_LEAST_INFERENCE_BYTES, footprint.activations(usual))
    return max(usual.longest, math.floor(allowed / footprint.inference_bytes(usual.longest)))
