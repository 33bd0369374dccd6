"""The one place where a module's `forward` is replaced: for the CPU kernels, the compiler and sharding."""

import functools
from collections.abc import Callable
from typing import Any

from torch import nn


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any]) -> None:
    """Makes the module call `wrapper(forward, *inputs)`, where `forward` is what it called before.

    The module keeps its class, its hooks and the names of its weights, as it would not inside a wrapping module.
    """
    module.forward = functools.partial(wrapper, module.forward)
