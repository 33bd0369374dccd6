"""Dropout whose masks cost a fraction of torch's on CPU, where drawing them can rival a layer's matrix products."""

import math

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def dropout_rate(module: nn.Dropout | None) -> float:
    """Returns the probability with which the module drops a value in its present mode. It is 0 without a module."""
    return module.p if module is not None and module.training else 0.0


def dropout(values: Tensor, module: nn.Dropout | None) -> Tensor:
    """Applies the module's dropout, if there is a module."""
    return dropped(values, dropout_rate(module))


def dropped(values: Tensor, p: float) -> Tensor:
    """Returns the values after dropout with probability `p`."""
    if not p:
        return values
    if _draws_own_mask(values):
        return values * dropout_mask(values.shape, p, values.dtype)
    return functional.dropout(values, p)


def add_dropped(residual: Tensor, values: Tensor, module: nn.Dropout | None) -> Tensor:
    """Returns `residual + dropout(values, module)`, in one operation on CPU."""
    p = dropout_rate(module)
    if p and _draws_own_mask(values):
        return torch.addcmul(residual, values, dropout_mask(values.shape, p, values.dtype))
    return residual + dropped(values, p)


def _draws_own_mask(values: Tensor) -> bool:
    """Tells whether to use `dropout_mask`. A GPU and the compiler draw masks inside their own kernels."""
    return values.is_cpu and not torch.compiler.is_compiling()


def dropout_mask(shape: tuple[int, ...], p: float, dtype: torch.dtype) -> Tensor:
    """Returns factors in that shape, each 0 with probability `p` and otherwise 1 / (1 - p).

    Each takes 16 random bits. The seed comes from torch, so seeding and recomputation work as for its own dropout.
    """
    count = math.prod(shape)
    threshold = min(round(p * 2**16), 2**16 - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 3) // 4)
    kept = torch.from_numpy((bits.view(np.uint16)[:count] >= threshold).view(np.uint8))
    return kept.to(dtype).mul_(2**16 / (2**16 - threshold)).view(shape)
