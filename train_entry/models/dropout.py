"""Dropout whose masks cost a fraction of torch's on CPU, where drawing them can rival a layer's matrix products."""

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional


def is_active(module: nn.Dropout | None) -> bool:
    return module is not None and module.training and module.p > 0


def dropout(values: Tensor, module: nn.Dropout | None) -> Tensor:
    if module is None or not is_active(module):
        return values
    return values * _mask(values, module.p) if _draws_own_mask(values) else functional.dropout(values, module.p)


def add_dropped(residual: Tensor, values: Tensor, module: nn.Dropout | None) -> Tensor:
    if module is not None and is_active(module) and _draws_own_mask(values):
        return torch.addcmul(residual, values, _mask(values, module.p))
    return residual + dropout(values, module)


def _draws_own_mask(values: Tensor) -> bool:
    """The compiler draws masks inside its kernels."""
    return values.is_cpu and not torch.compiler.is_compiling()


def dropout_mask(count: int, rate: float, dtype: torch.dtype) -> Tensor:
    """Takes 16 random bits a value. The seed comes from torch, so seeding and recomputation work as for its own."""
    threshold = min(round(rate * 2**16), 2**16 - 1)
    bits = np.random.SFC64(int(torch.randint(2**62, ()))).random_raw(-(-count // 4))
    kept = torch.from_numpy((bits.view(np.uint16)[:count] >= threshold).view(np.uint8))
    return kept.to(dtype).mul_(2**16 / (2**16 - threshold))


def _mask(like: Tensor, rate: float) -> Tensor:
    return dropout_mask(like.numel(), rate, like.dtype).view(like.shape)
