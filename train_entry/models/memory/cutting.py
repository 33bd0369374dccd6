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
# Kept activations cost more than their bytes, in the allocator's fragments and in tensors that are not counted.
_KEPT_SHARE = 0.6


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


def room_for_activations(footprint: Footprint, heaviest: Load, total: float, free: float, freed: float) -> float:
    """Returns the bytes in which each process may keep activations that it would otherwise recompute.

    `free` is what the device has between two steps, and `freed` is what this process has given back since its peak.
    """
    is_host = footprint.sizes.device == "cpu"
    processes = footprint.processes if is_host else 1
    yet_to_take = processes * max(footprint.activations(heaviest), freed) + is_host * footprint.checkpoint
    spare = min(total - footprint.on_device(heaviest), free - yet_to_take) - (1 - _USABLE_SHARE) * total
    return max(0, _KEPT_SHARE * spare / processes)


def token_budget(footprint: Footprint, usual: Load) -> int:
    """Returns the tokens of a pass without gradients that takes no more memory than training on `usual` does.

    Neither the device's size nor the process count plays a part, so they cannot change a score.
    """
    allowed = max(_LEAST_INFERENCE_BYTES, footprint.activations(usual))
    return max(usual.longest, math.floor(allowed / footprint.inference_bytes(usual.longest)))
