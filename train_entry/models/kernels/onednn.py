"""Chooses the matrix products that go to oneDNN on CPU, and keeps their shapes few.

torch multiplies in fp32 with MKL, which leaves out AVX-512 on AMD's processors. oneDNN, which torch also has, is over
twice as fast there. The choice follows the processor and the shapes, and never a timing, so a run's bits repeat.

oneDNN plans a kernel for each new shape, and keeps about 0.4 MB for it. So rows are padded to a few counts.
"""

import contextlib
import functools
import threading
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor

from train_entry.distributed.autocasting import autocast_type

_SMALLEST_PRODUCT = 10_000_000
"""The multiplications below which oneDNN's call costs more than it saves."""
_LARGE_WEIGHT = 100_000
"""oneDNN reads a weight of so many values faster, even for a single row."""
_FEWEST_FILLED_ROWS = 64
_NARROW = 256
_CPUINFO = Path("/proc/cpuinfo")
_SWITCH_LOCK = threading.RLock()
_AS_IT_IS = contextlib.nullcontext()


@functools.cache
def onednn_types() -> frozenset[torch.dtype]:
    """Returns the types in which this machine's CPU multiplies with oneDNN."""
    if not torch.backends.mkldnn.is_available() or torch.backends.cpu.get_cpu_capability() != "AVX512":
        return frozenset()
    words = _CPUINFO.read_text().partition("\n\n")[0].split() if _CPUINFO.exists() else []
    types = {torch.bfloat16} if "avx512_bf16" in words else set()
    if "AuthenticAMD" in words and "amx_bf16" not in words and _keeps_32_bits():
        types.add(torch.float32)
    return frozenset(types)


def suits_onednn(like: Tensor, dtype: torch.dtype, rows: int, weight_size: int) -> bool:
    """Tells whether oneDNN multiplies so many rows by a weight of so many values, on that tensor's device."""
    is_large = rows > 0 and (weight_size >= _LARGE_WEIGHT or rows * weight_size >= _SMALLEST_PRODUCT)
    return is_large and like.is_cpu and dtype in onednn_types() and bool(torch.backends.mkldnn.enabled)


def uses_onednn(values: Tensor, dtype: torch.dtype, out_features: int) -> bool:
    """Tells whether oneDNN multiplies these values, (..., in_features), in that type."""
    in_features = values.shape[-1]
    return suits_onednn(values, dtype, values.numel() // max(1, in_features), in_features * out_features)


def multiplying(with_onednn: bool) -> contextlib.AbstractContextManager[None]:
    """Wraps calls of torch's own products. With `with_onednn`, those in fp32 go to oneDNN, as those in bf16 do."""
    return _fp32_through_onednn() if with_onednn and torch.float32 in onednn_types() else _AS_IT_IS


def padded_row_count(rows: int) -> int:
    """Rounds up to one of 8 counts between two powers of two, or from 512 on to one of 16."""
    step = 1 if rows <= 8 else max(4, (1 << rows.bit_length()) // (16 if rows < 512 else 32))
    return -(-rows // step) * step


def padded_rows(values: Tensor) -> Tensor:
    """Returns the matrix in one block of memory, with rows of zeros up to `padded_row_count`."""
    missing = padded_row_count(values.shape[0]) - values.shape[0]
    return torch.cat([values, values.new_zeros(missing, values.shape[1])]) if missing else values.contiguous()


def with_filler_rows(values: Tensor, out_features: int) -> Tensor:
    """Returns the values as a matrix, which is padded if oneDNN will multiply it."""
    rows = values if values.ndim == 2 else values.reshape(-1, values.shape[-1])
    return padded_rows(rows) if uses_onednn(rows, autocast_type(rows) or rows.dtype, out_features) else rows


def filler_count(ids: Tensor, hidden_size: int) -> int:
    """Returns the rows to add to a batch of these token ids, so that none of its products needs a padded copy.

    A narrow model gets one of only 4 counts between two powers of two, or its plans would outweigh its weights.
    """
    rows = len(ids)
    if rows < _FEWEST_FILLED_ROWS or not suits_onednn(ids, autocast_type(ids) or torch.float32, rows, _LARGE_WEIGHT):
        return 0
    return -rows % max(4, (1 << rows.bit_length()) // 8) if hidden_size < _NARROW else padded_row_count(rows) - rows


@contextlib.contextmanager
def _fp32_through_onednn() -> Iterator[None]:
    """Lets oneDNN round to bf16, which is torch's only switch for sending fp32 there. It rounds only with AMX."""
    with _SWITCH_LOCK:  # the switch is the whole process's, and a second thread would restore the first one's value
        before = torch._C._get_fp32_precision_getter("mkldnn", "matmul")
        torch._C._set_fp32_precision_setter("mkldnn", "matmul", "bf16")
        try:
            yield
        finally:
            # The getter also gives a value that is only inherited, which must not become this operation's own.
            torch._C._set_fp32_precision_setter("mkldnn", "matmul", "none")
            if torch._C._get_fp32_precision_getter("mkldnn", "matmul") != before:
                torch._C._set_fp32_precision_setter("mkldnn", "matmul", before)


def _keeps_32_bits() -> bool:
    """Tells whether oneDNN leaves the last bit of each factor as it is, although it may round."""
    values = torch.full((256, 256), 1 + 2**-23, dtype=torch.float32, device="cpu")
    identity, product = torch.eye(256, dtype=torch.float32, device="cpu"), torch.empty_like(values)
    with _fp32_through_onednn():
        return all(torch.mm(*pair, out=product).equal(values) for pair in ((values, identity), (identity, values)))
