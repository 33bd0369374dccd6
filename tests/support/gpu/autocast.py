"""CUDA's autocast for the simulated GPU. Its lists of operators are read from the header that torch is built with.

torch's own kernels for it would skip every tensor here, since they see host tensors. These take their place in the
dispatcher, so that they also reach the operators that a composite one calls, such as the two of `cross_entropy`.
"""

import contextlib
import functools
import re
import threading
import warnings
from pathlib import Path
from unittest import mock

import torch
from torch._C import DispatchKey

from tests.support.gpu.device import is_on_gpu, tensors_in

_KEY = DispatchKey.AutocastCUDA
_BOTH_KEYS = torch._C.DispatchKeySet(_KEY).add(DispatchKey.AutocastCPU)


class _Cache(threading.local):
    def __init__(self):
        self.casts = {}
        """Each trained weight and its 16-bit copy, by the weight's id, until the outermost autocast block ends."""


_cache = _Cache()


@contextlib.contextmanager
def cuda_autocast():
    """Registers the kernels. A thread reaches them inside `reaching_autocast`."""
    clear = torch.clear_autocast_cache

    def clear_both_caches():
        _cache.casts.clear()
        clear()

    with torch.library._scoped_library("aten", "IMPL") as library:
        with warnings.catch_warnings(action="ignore"):  # that a kernel is overridden
            for operator, policy in _policies().items():
                library.impl(operator, functools.partial(_kernel, operator, policy), _KEY.name, allow_override=True)
        with mock.patch.object(torch, "clear_autocast_cache", clear_both_caches):
            yield


def reaching_autocast():
    """Gives this thread's calls the dispatch key that a CUDA tensor has. `torch.autocast` then turns it on and off."""
    return torch._C._IncludeDispatchKeyGuard(_KEY)


@functools.cache
def _policies():
    header = (Path(torch.__file__).parent / "include/ATen/autocast_mode.h").read_text().replace("\\\n", " ")
    lists = {
        "LOWER_PRECISION_FP": _in_16_bits,
        "FP32": _in_fp32,
        "FP32_SET_OPT_DTYPE": _sum_in_fp32,
        "PROMOTE": _widest,
    }
    policies = {torch.ops.aten.binary_cross_entropy.default: _refuse}
    for title, policy in lists.items():
        (line,) = re.findall(rf"#define AT_FORALL_{title}\(_\)(.*)", header)
        for name, overload in re.findall(r"_\((\w+)(?:, (\w+))?\)", line):
            policies[getattr(getattr(torch.ops.aten, name), overload or "default")] = policy
    return policies


def _kernel(operator, policy, *args, **kwargs):
    with torch._C.DisableTorchFunction():
        if not any(map(is_on_gpu, tensors_in(*args))):
            with torch._C._ExcludeDispatchKeyGuard(torch._C.DispatchKeySet(_KEY)):
                return operator(*args, **kwargs)
        with torch._C._ExcludeDispatchKeyGuard(_BOTH_KEYS):
            return policy(operator, args, kwargs)


def _in_16_bits(operator, args, kwargs):
    return operator(*_cast(args, torch.get_autocast_dtype("cuda")), **kwargs)


def _in_fp32(operator, args, kwargs):
    return operator(*_cast(args, torch.float32), **kwargs)


def _sum_in_fp32(operator, args, kwargs):
    """Asks for a result in fp32, unless the caller has asked for a type."""
    if _is_eligible(args[0]) and kwargs.get("dtype") is None and not isinstance(args[-1], torch.dtype):
        is_positional = len(args) == len(operator._schema.arguments)
        args, kwargs = args[:-1] if is_positional else args, kwargs | {"dtype": torch.float32}
    return operator(*args, **kwargs)


def _widest(operator, args, kwargs):
    has_fp32 = any(_is_eligible(each) and each.dtype == torch.float32 for each in tensors_in(*args))
    return (_in_fp32 if has_fp32 else _in_16_bits)(operator, args, kwargs)


def _refuse(operator, args, kwargs):
    raise RuntimeError(f"{operator} is unsafe to autocast.")


def _is_eligible(value):
    return torch.is_tensor(value) and value.is_floating_point() and value.dtype != torch.float64 and is_on_gpu(value)


def _cast(value, dtype):
    if isinstance(value, list | tuple):
        return [_cast(each, dtype) for each in value]
    if not _is_eligible(value) or value.dtype == dtype:
        return value
    is_weight = value.dtype == torch.float32 and value.requires_grad and value.is_leaf and not value._is_view()
    if not (is_weight and torch.is_autocast_cache_enabled()):
        return value.to(dtype)
    if id(value) not in _cache.casts:
        with torch.enable_grad():  # a later call in the block may need the gradient
            _cache.casts[id(value)] = value, value.to(dtype)
    return _cache.casts[id(value)][1]
