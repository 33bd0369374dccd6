"""Dropout whose masks cost a fraction of torch's on CPU, where drawing them can rival a layer's matrix products."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def is_active(module: nn.Dropout | None) -> bool:
    """Tells whether the module would drop anything in its present mode."""
    return module is not None and module.training and module.p > 0


def dropout(values: Tensor, module: nn.Dropout | None) -> Tensor:
    """Applies the module's dropout, if there is a module."""
    return dropped(values, module.p) if module is not None and is_active(module) else values


def dropped(values: Tensor, p: float) -> Tensor:
    """Returns the values after dropout with probability `p`."""
    if not p:
        return values
    return values * _mask_like(values, p) if _draws_own_mask(values) else functional.dropout(values, p)


def add_dropped(residual: Tensor, values: Tensor, module: nn.Dropout | None) -> Tensor:
    """Returns `residual + dropout(values, module)`, in one operation on CPU."""
    if module is not None and is_active(module) and _draws_own_mask(values):
        return torch.addcmul(residual, values, _mask_like(values, module.p))
    return residual + dropout(values, module)


def _draws_own_mask(values: Tensor) -> bool:
    """Tells whether to use `dropout_mask`. A GPU and the compiler draw masks inside their own kernels."""
    return values.is_cpu and not torch.compiler.is_compiling()


def dropout_mask(count: int, p: float, dtype: torch.dtype) -> Tensor:
    """Returns (count,) factors, each 0 with probability `p` and otherwise 1 / (1 - p).

    Each takes 16 random bits. The seed comes from torch, so seeding and recomputation work as for its own dropout.
    """
    threshold = min(round(p * 2**16), 2**16 - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw((count + 3) // 4)
    kept = torch.from_numpy((bits.view(np.uint16)[:count] >= threshold).view(np.uint8))
    return kept.to(dtype).mul_(2**16 / (2**16 - threshold))


def _mask_like(like: Tensor, p: float) -> Tensor:
    return dropout_mask(like.numel(), p, like.dtype).view(like.shape)
