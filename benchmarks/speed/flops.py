"""Counts the operations of the matrix products in a piece of code, without computing the products."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count, sdpa_flop_count

aten = torch.ops.aten
_IN_PLACE = (aten.addmm_, aten.baddbmm_)
# Torch's counter knows only the products that make a new tensor, and only a GPU's fused attention.
_FORMULAS = {
    **dict.fromkeys(_IN_PLACE, lambda _, left, right, **others: 2 * left.numel() * right[-1]),
    aten._scaled_dot_product_flash_attention_for_cpu: lambda *shapes, **others: sdpa_flop_count(*shapes[:3]),
    aten._scaled_dot_product_flash_attention_for_cpu_backward: (
        lambda *shapes, **others: sdpa_backward_flop_count(*shapes[:4])
    ),
}


@contextlib.contextmanager
def counting_flops() -> Iterator[Callable[[], int]]:
    """Yields a function that gives the count so far. The code's results are wrong, since its products are zero.

    oneDNN is off, so that podtrain pads no rows for it.
    """
    counter = FlopCounterMode(display=False, custom_mapping=_FORMULAS)
    with torch.backends.mkldnn.flags(enabled=False, allow_tf32=None), _ZeroProducts(), counter:
        yield counter.get_total_flops


class _ZeroProducts(TorchDispatchMode):
    """Skips the products, which are most of a pass, and very slow in bf16 without oneDNN."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func.namespace == "mkldnn":
            raise RuntimeError(f"{func} ran although oneDNN is off, so its operations would not be counted.")
        if func.overloadpacket in _IN_PLACE:
            return args[0]
        if func.overloadpacket not in (aten.mm, aten.addmm, aten.bmm, aten.baddbmm):
            return func(*args, **kwargs)
        if "out" in kwargs:
            return kwargs["out"].zero_()
        left, right = [each for each in args if isinstance(each, torch.Tensor)][-2:]
        return left.new_zeros(*left.shape[:-1], right.shape[-1], dtype=kwargs.get("out_dtype"))
