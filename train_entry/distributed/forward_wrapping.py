"""The one place where a module's `forward` is replaced: for the kernels, the compiler and sharding."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
from torch import nn

Hook = TypeVar("Hook", bound=Callable[..., Any])

_SKIPPABLE_HOOKS: set[Callable[..., Any]] = set()
_THREAD = threading.local()


@dataclass(eq=False)
class _Wrapping:
    """A module's new `forward`, as the method `call`.

    The compiler knows a method by its code, so layers that are alike share their graphs. It would know a `partial` by
    its identity, and compile each layer anew. A closure would not be copied with the model.
    """

    wrapper: Callable[..., Any]
    forward: Callable[..., Any]
    is_skippable: bool
    """Whether it computes what the module's own `forward` does."""

    def call(self, /, *inputs: Any, **keywords: Any) -> Any:
        return self.wrapper(self.forward, *inputs, **keywords)


def wrap_forward(module: nn.Module, wrapper: Callable[..., Any], is_skippable: bool = False) -> None:
    """Makes the module call `wrapper(forward, *inputs)`, where `forward` is what it called before.

    The module keeps its class, its hooks and the names of its weights, as it would not inside a wrapping module.
    """
    module.forward = _Wrapping(wrapper, module.forward, is_skippable).call


def skippable(hook: Hook) -> Hook:
    """Marks a forward pre-hook that a kernel need not call."""
    _SKIPPABLE_HOOKS.add(hook)
    return hook


def is_watched(module: nn.Module) -> bool:
    """Tells whether a kernel must call the module, since a device map or a user has hooked it or changed its pass."""
    watched: set[nn.Module] | None = getattr(_THREAD, "watched", None)
    if watched is None:
        return _is_hooked_or_replaced(module)
    if _is_hooked_or_replaced(module):
        watched.add(module)
    return module in watched


@contextlib.contextmanager
def staying_watched(watched: set[nn.Module]) -> Iterator[None]:
    """Adds to the set each module that `is_watched`, and counts all those in it as watched.

    A layer's pass and its recomputation share a set, so that both take the same kernels even if a hook goes in between.
    """
    outer, _THREAD.watched = getattr(_THREAD, "watched", None), watched
    try:
        yield
    finally:
        _THREAD.watched = outer


def _is_hooked_or_replaced(module: nn.Module) -> bool:
    forward = vars(module).get("forward")
    if module._forward_hooks or module._backward_hooks or module._backward_pre_hooks:
        return True
    wrapping = getattr(forward, "__self__", None)
    is_replaced = forward is not None and not (type(wrapping) is _Wrapping and wrapping.is_skippable)
    return is_replaced or not all(hook in _SKIPPABLE_HOOKS for hook in module._forward_pre_hooks.values())


def is_traced() -> bool:
    """Tells whether the compiler, an export or `torch.func` follows the pass. They need the stock operations."""
    return torch.compiler.is_compiling() or torch.jit.is_tracing() or torch._C._are_functorch_transforms_active()
