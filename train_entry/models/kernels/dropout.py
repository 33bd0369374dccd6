"""Dropout whose masks cost a fraction of torch's on CPU, where drawing them can rival a layer's matrix products."""

import functools
import math

import torch
from torch import Tensor, nn
from torch.nn import functional

_POOL = 2**16
_RUN = 64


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

    It copies short runs of them from random places in a shuffled pool, so one random number serves a whole run. The
    numbers are torch's, so seeding and recomputation work as for its own dropout.
    """
    count = math.prod(shape)
    return _runs(p, dtype).index_select(0, torch.randint(_POOL, (-(-count // _RUN),))).view(-1)[:count].view(shape)


@functools.lru_cache(16)
def _runs(p: float, dtype: torch.dtype) -> Tensor:
    """Returns the run that begins at each place of the pool, as a view. The pool's end joins its start.

    A type of 16 bits rounds the factor. The share that is kept follows it, so that the factors' mean is still 1.
    """
    factor = torch.tensor(1 / max(1 - p, 1 / _POOL), dtype=dtype)
    places = torch.randperm(_POOL, generator=torch.Generator().manual_seed(0))
    pool = (places < round(_POOL / float(factor))) * factor
    return torch.cat([pool, pool[: _RUN - 1]]).unfold(0, _RUN, 1)
