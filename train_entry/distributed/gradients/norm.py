"""The L2 norm of a gradient that lies in several tensors, and perhaps on several ranks."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from train_entry.distributed.ranks import Ranks

# CUDA's `dot` takes fewer than 2**31 values.
_MOST_VALUES_IN_A_DOT = 2**30
_HALF_BITS = 20
"""The largest value is scaled to below 2**20, so that 2**22 rounded squares fit in 64 bits."""
_CHUNK = {"cpu": 2**16, "cuda": 2**22}


def sum_of_squares(tensors: Sequence[Tensor]) -> float:
    """Returns the sum of the squares in flat tensors. Its last bits depend on where they are cut."""
    chunks = [chunk for values in tensors for chunk in values.split(_MOST_VALUES_IN_A_DOT)]
    squares = sum(_read([chunk.dot(chunk) for chunk in chunks]))
    if math.isinf(squares):  # large finite gradients overflow when squared in 32 bits
        lengths = _read([torch.linalg.vector_norm(chunk, dtype=torch.float64) for chunk in chunks])
        return sum(length * length for length in lengths)
    return squares


def exact_norm(tensors: Sequence[Tensor], ranks: Ranks) -> float:
    """Returns the norm of all the ranks' flat tensors, with the same bits however the values are divided.

    Each square is rounded to 40 bits of the largest, and integers add up alike in any order.
    """
    tensors = [values for values in tensors if values.numel()]
    bounds = [abs(bound) for bound in _read([bound for values in tensors for bound in values.aminmax()])]
    largest = _largest(ranks.all_gather_values(_largest(bounds)))
    if not (largest and math.isfinite(largest)):
        return largest
    scale = 2.0 ** min(_HALF_BITS - math.frexp(largest)[1], 126)
    chunks = [chunk for values in tensors for chunk in values.split(_CHUNK[values.device.type])]
    total = sum(_read([(chunk * scale).square_().round_().long().sum() for chunk in chunks]))
    return math.sqrt(sum(ranks.all_gather_values(total))) / scale


def _read(scalars: Sequence[Tensor]) -> list[float]:
    """Returns the values of tensors of one number each, with a single wait for the device."""
    return torch.stack([each.to(scalars[0].device) for each in scalars]).tolist() if scalars else []


def _largest(numbers: Sequence[float]) -> float:
    return math.nan if any(map(math.isnan, numbers)) else max(numbers, default=0.0)
