"""Deferred initialization: tensors that record how to compute their values, so that no process holds a whole model.

transformers builds and loads a model in its own way, on tensors that only record what is done to them. A rank then
replays the recipes of the weights that it needs, and gets the very values of an ordinary build.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from train_entry.distributed.devices import map_tensors

aten = torch.ops.aten
_FACTORIES = (aten.empty, aten.zeros)
_COPIES = (aten._to_copy, aten.clone, aten.stack, aten.cat)
_OVERWRITES = (aten.normal_, aten.uniform_, aten.fill_, aten.zero_, aten.copy_)
_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass
class Recipe:
    """A function that computes a tensor's values. A tensor shares it with its views, as it would its storage."""

    make: Callable[[], Tensor]
    stored: Tensor | None = None
    """A memory-mapped tensor that has the same values in another type, if there is one."""
    refusal: Exception | None = None
    """What to raise if the tensor is changed."""


@dataclass(frozen=True, eq=False)
class Copy:
    """The recipe of a cast, a clone, a stack or a concatenation. `meta` has the result's shape."""

    func: Any
    arguments: Any
    keywords: Any
    meta: Tensor

    def __call__(self) -> Tensor:
        values: Tensor = self.func(*map_tensors(self.arguments, values_of), **self.keywords)
        return values


def _identity(values: Tensor) -> Tensor:
    return values


class Deferred(Tensor):
    """A tensor whose values are made each time that they are needed."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    meta: Tensor
    recipe: Recipe
    take_view: Callable[[Tensor], Tensor]
    """Takes this view from what the recipe makes."""

    @staticmethod
    def __new__(cls, meta: Tensor, device: torch.device, recipe: Recipe, take_view: Any = _identity) -> "Deferred":
        tensor: Deferred = Tensor._make_wrapper_subclass(
            cls, meta.shape, meta.stride(), meta.storage_offset(), dtype=meta.dtype, device=device
        )
        tensor.meta, tensor.recipe, tensor.take_view = meta, recipe, take_view
        return tensor

    def __init__(self, *_: Any) -> None:
        pass

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Deferred(size={tuple(self.shape)}, dtype={self.dtype})"

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        values = values_of(self).clone()
        return nn.Parameter(values, self.requires_grad) if isinstance(self, nn.Parameter) else values

    @property
    def is_whole(self) -> bool:
        """Whether this is what its recipe makes, and no view of that."""
        return self.take_view is _identity

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, values: Tensor) -> None:
        """Replaces the recipe too. torch's own setter would take only the new shape."""
        if self.recipe.refusal:
            raise self.recipe.refusal
        if not isinstance(values, Deferred):
            values = Deferred(_meta_of(values), values.device, Recipe(values.detach().clone))
        Tensor.data.__set__(self, values)  # type: ignore[attr-defined]
        self.meta, self.recipe, self.take_view = values.meta, values.recipe, values.take_view

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first, name = kwargs or {}, args[0], func.overloadpacket.__name__
        if func.is_view and isinstance(first, Deferred):
            return _view(func, first, args[1:], kwargs)
        if _is_copy_on_the_same_device(func, args, kwargs):
            return _copy(func, args, kwargs)
        if func is aten.set_.source_Tensor and args[1] is first:  # as when peft parametrizes a weight
            return first
        if torch.Tag.inplace_view in func.tags or isinstance(kwargs.get("out"), Deferred) or "_foreach" in name:
            raise NotImplementedError(f"{name} cannot be applied to a weight that is not in memory.")
        if name.endswith("_") and isinstance(first, Deferred):
            return _change(func, first, args[1:], kwargs)
        return func(*map_tensors(args, values_of), **map_tensors(kwargs, values_of))


def values_of(tensor: Tensor) -> Tensor:
    """Computes a deferred tensor's values. Any other tensor is returned as it is."""
    return tensor.take_view(tensor.recipe.make()) if isinstance(tensor, Deferred) else tensor


def flat_range(tensor: Tensor, start: int, end: int) -> Tensor:
    """Returns the values from `start` up to `end` of the flattened tensor. Of a stored one, only those are read."""
    if isinstance(tensor, Deferred) and tensor.is_whole and tensor.recipe.stored is not None:
        return tensor.recipe.stored.reshape(-1)[start:end].to(tensor.dtype)
    return values_of(tensor).detach().reshape(-1)[start:end]


def replace_tensors(model: nn.Module, replacement: Callable[[Tensor], Tensor]) -> None:
    """Puts what `replacement` returns in the place of each weight and buffer. Tied ones stay tied."""
    new: dict[Tensor, Any] = {buffer: replacement(buffer) for buffer in model.buffers()}
    for weight in model.parameters():
        values = replacement(weight)
        new[weight] = weight if values is weight else nn.Parameter(values, weight.requires_grad)
    for module in model.modules():
        for own in (module._parameters, module._buffers):
            own.update({name: new[tensor] for name, tensor in own.items() if tensor is not None})


def is_deferring() -> bool:
    """Tells whether the caller is in a block of `deferring_weights`."""
    return isinstance(torch.empty(1, 1, device="cpu"), Deferred)


@contextlib.contextmanager
def deferring_weights() -> Iterator[None]:
    """Defers the matrices that are made in the block, and the copies of those that are mapped from a file."""
    before = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"  # a mode holds only in its own thread
    try:
        with _DeferringMode():
            yield
    finally:
        del os.environ[_NO_THREADS]
        if before is not None:
            os.environ[_NO_THREADS] = before


class _DeferringMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.overloadpacket in _FACTORIES and len(args[0]) > 1 and str(kwargs.get("device") or "cpu") == "cpu":
            meta = func(*args, **kwargs | {"device": "meta"})
            if meta.is_floating_point():
                return Deferred(meta, torch.device("cpu"), Recipe(functools.partial(func, *args, **kwargs)))
        if _is_copy_on_the_same_device(func, args, kwargs) and all(map(_is_mapped_matrix, _tensors_in(args[0]))):
            return _copy(func, args, kwargs)
        return func(*args, **kwargs)


def _view(func: Any, base: Deferred, arguments: Any, keywords: Any) -> Any:
    if func.overloadpacket in (aten.detach, aten.alias):
        return Deferred(base.meta, base.device, base.recipe, base.take_view)
    take_view, metas = base.take_view, func(base.meta, *arguments, **keywords)

    def apply(values: Tensor) -> Any:
        return func(take_view(values), *arguments, **keywords)

    if isinstance(metas, Tensor):
        return Deferred(metas, base.device, base.recipe, apply)
    return [
        Deferred(meta, base.device, base.recipe, lambda values, index=index: apply(values)[index])
        for index, meta in enumerate(metas)
    ]


def _copy(func: Any, arguments: Any, keywords: Any) -> Deferred:
    source = _tensors_in(arguments[0])[0]
    meta = func(*map_tensors(arguments, _meta_of), **{key: item for key, item in keywords.items() if key != "device"})
    frozen = map_tensors(arguments, _snapshot)
    stored = source if func.overloadpacket is aten._to_copy and _is_mapped_matrix(source) else None
    return Deferred(meta, source.device, Recipe(Copy(func, frozen, keywords, meta), stored))


def _change(func: Any, tensor: Deferred, arguments: Any, keywords: Any) -> Deferred:
    """Records an operation in place. A random one also runs now, so that the generator moves on as it would have."""
    recipe, take_view, meta = tensor.recipe, tensor.take_view, tensor.meta
    if recipe.refusal:
        raise recipe.refusal
    frozen, before = map_tensors(arguments, _snapshot), recipe.make
    if take_view is _identity and func.overloadpacket in _OVERWRITES:
        before = functools.partial(torch.empty_like, meta, device="cpu")
    state = None
    if torch.Tag.nondeterministic_seeded in func.tags:
        state = (keywords.get("generator") or torch.default_generator).get_state()
        func(take_view(before()), *map_tensors(frozen, values_of), **keywords)

    def make() -> Tensor:
        values = before()
        generator = {} if state is None else {"generator": torch.Generator().set_state(state)}
        func(take_view(values), *map_tensors(frozen, values_of), **keywords | generator)
        return values

    recipe.make, recipe.stored = make, None
    return tensor


def _snapshot(tensor: Tensor) -> Tensor:
    """Returns a copy that later changes to the tensor do not affect."""
    if isinstance(tensor, Deferred):
        return Deferred(tensor.meta, tensor.device, Recipe(tensor.recipe.make), tensor.take_view)
    return tensor if _is_mapped_matrix(tensor) else tensor.detach().clone()


def _is_copy_on_the_same_device(func: Any, arguments: Any, keywords: Any) -> bool:
    return func.overloadpacket in _COPIES and keywords.get("device") in (None, _tensors_in(arguments[0])[0].device)


def _is_mapped_matrix(tensor: Tensor) -> bool:
    is_plain = type(tensor) is Tensor and tensor.is_cpu
    return is_plain and tensor.ndim > 1 and not tensor.untyped_storage().resizable()


def _meta_of(tensor: Tensor) -> Tensor:
    return tensor.meta if isinstance(tensor, Deferred) else torch.empty_like(tensor, device="meta")


def _tensors_in(argument: Any) -> list[Tensor]:
    return [argument] if isinstance(argument, Tensor) else list(argument)
