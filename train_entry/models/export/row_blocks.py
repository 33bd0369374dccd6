"""Computes a deferred tensor a block of rows at a time, so that not even one large tensor is whole in memory.

A row is an index of the first dimension. The request for some rows is passed down through views, casts, stacks and
concatenations, to recipes that can make just those. Any other recipe is computed whole, once for all its blocks.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from train_entry.distributed.deferred import Copy, Deferred, Recipe

aten = torch.ops.aten
VALUES_IN_A_BLOCK = 2**18
"""Few enough for several copies in float64 to take little memory, and enough to hide Python's own time."""


@dataclass(frozen=True, eq=False)
class _ByRows:
    """The recipe of a tensor whose rows can be made by themselves."""

    make_rows: Callable[[slice], Tensor]
    meta: Tensor

    def __call__(self) -> Tensor:
        return self.make_rows(slice(0, len(self.meta)))


def by_rows(shape: Sequence[int], dtype: torch.dtype, make_rows: Callable[[slice], Tensor]) -> Deferred:
    """Returns a deferred tensor whose rows come from `make_rows`."""
    meta = torch.empty(shape, dtype=dtype, device="meta")
    return Deferred(meta, torch.device("cpu"), Recipe(_ByRows(make_rows, meta)))


def rows_of(tensor: Tensor, rows: slice) -> Tensor:
    """Computes `tensor[rows]`. The result may be shared, and must not be changed."""
    if not isinstance(tensor, Deferred):
        return tensor.detach()[rows]
    make, wanted = tensor.recipe.make, tensor.meta[rows]
    if not (isinstance(make, _ByRows | Copy) and _is_plain_view(wanted, make.meta)):
        return tensor.take_view(_whole(make))[rows]
    # A view's strides tell which rows of the recipe's tensor it reaches into.
    row_size, first = math.prod(make.meta.shape[1:]), int(wanted.storage_offset())
    last = first + sum((size - 1) * stride for size, stride in zip(wanted.shape, wanted.stride(), strict=True))
    needed = slice(first // row_size, last // row_size + 1)
    made = (make.make_rows(needed) if isinstance(make, _ByRows) else _copied_rows(make, needed)).contiguous()
    return made.as_strided(wanted.shape, wanted.stride(), made.storage_offset() + first % row_size)


def row_blocks(tensor: Tensor) -> list[slice]:
    """Divides a tensor's rows into blocks."""
    row_size, count = math.prod(tensor.shape[1:]), len(tensor)
    made = getattr(tensor.recipe.make, "meta", tensor) if isinstance(tensor, Deferred) else tensor
    # Each block of one expert's matrix would compute that expert, which is a single row of its stack.
    step = max(1, count if made.ndim > tensor.ndim else VALUES_IN_A_BLOCK // max(1, row_size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def blocks_of(tensor: Tensor) -> Iterator[Tensor]:
    """Yields a tensor's values, in order, a block of rows at a time."""
    tensor = tensor if tensor.ndim else tensor[None]
    try:
        yield from (rows_of(tensor, rows) for rows in row_blocks(tensor))
    finally:
        _whole.cache_clear()


@contextlib.contextmanager
def reading_by_rows() -> Iterator[None]:
    """Has the block compare deferred tensors, and look up their rows, without computing them whole.

    transformers compares tied tables as it loads them, and peft looks up the rows of the tokens that train.
    """
    try:
        with _RowsMode():
            yield
    finally:
        _whole.cache_clear()


class _RowsMode(TorchDispatchMode):
    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if args and isinstance(first := args[0], Deferred) and first.ndim:
            if func is aten.equal.default and first.shape == args[1].shape:
                return all(torch.equal(rows_of(first, rows), rows_of(args[1], rows)) for rows in row_blocks(first))
            if func is aten.index.Tensor and len(args[1]) == 1 and _are_row_numbers(ids := args[1][0]):
                return torch.cat([rows_of(first, slice(row, row + 1)).clone() for row in ids.tolist()])
        return func(*args, **kwargs or {})


def _is_plain_view(view: Tensor, base: Tensor) -> bool:
    """Tells whether a view's strides count the values of its base, row after row."""
    return base.is_contiguous() and base.ndim > 0 and view.numel() > 0 and view.dtype == base.dtype


def _are_row_numbers(ids: Tensor) -> bool:
    return ids.dtype == torch.int64 and ids.ndim == 1 and len(ids) > 0 and bool((ids >= 0).all())


@functools.lru_cache(maxsize=2)  # a merged weight, and the weight of its base
def _whole(make: Callable[[], Tensor]) -> Tensor:
    return make()


def _copied_rows(copy: Copy, rows: slice) -> Tensor:
    """Computes some rows of a cast, a clone, a stack or a concatenation, from the rows of its sources."""
    sources, *rest = copy.arguments
    if isinstance(sources, Tensor):
        return rows_of(sources, rows).to(copy.meta.dtype)
    dim = (rest[0] if rest else copy.keywords.get("dim", 0)) % copy.meta.ndim
    if copy.func.overloadpacket is aten.stack:
        sources = [source.unsqueeze(dim) for source in sources]
    if dim:
        return torch.cat([rows_of(source, rows) for source in sources], dim)
    pieces, start = [], 0
    for source in sources:
        if start < rows.stop and rows.start < start + len(source):
            pieces.append(rows_of(source, slice(max(0, rows.start - start), min(len(source), rows.stop - start))))
        start += len(source)
    return torch.cat(pieces).to(copy.meta.dtype)
