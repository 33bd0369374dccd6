"""Enters autocast, and extends it to the layers that it does not cover, above all the experts of a mixture.

transformers runs those through torch's grouped matrix product, in the type that their weights are stored in.
In fp32 that is a loop over the experts, and only in bf16 is it one kernel on the GPUs that have it.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.forward_wrapping import wrap_forward

ROW_MULTIPLE = 8
"""The grouped product takes only rows that are a multiple of 16 bytes long."""
_casts: ContextVar[dict[Tensor, Tensor] | None] = ContextVar("casts", default=None)


def is_expert_stack(module: nn.Module, shape: torch.Size) -> bool:
    """Tells whether a weight of the module holds one matrix for each expert. Biases and routers do not."""
    # transformers gives this method to every class whose experts it can run in groups.
    return len(shape) == 3 and hasattr(module, "_apply_gate")


def is_conv1d(module: nn.Module) -> bool:
    """Tells whether the module is GPT-2's transposed linear layer, without importing transformers."""
    return type(module).__name__ == "Conv1D"


def prepare_for_autocast(model: nn.Module) -> None:
    """Makes the model's experts compute in autocast's type, and mends the layers that would fail under autocast.

    Weights and gradients keep their own type.
    """
    for module in model.modules():
        if "forward" in vars(module):  # it has been prepared, or a task has replaced it
            continue
        kind, weights = type(module).__name__, dict(module.named_parameters(recurse=False))
        if stacks := [name for name, weight in weights.items() if is_expert_stack(module, weight.shape)]:
            wrap_forward(module, functools.partial(_with_cast_weights, module, stacks))
            if any(size % ROW_MULTIPLE for name in stacks for size in weights[name].shape[1:]):
                module.config._experts_implementation = "eager"  # type: ignore[union-attr]
        elif kind == "DisentangledSelfAttention" and "q_bias" in weights:
            # DeBERTa masks its scores with the lowest number of its queries' type, which this bias would make fp32.
            wrap_forward(module, functools.partial(_with_cast_weights, module, ["q_bias"]))
        elif kind == "FNetBasicFourierTransform":  # torch has no such transform in bf16
            wrap_forward(module, lambda stock, values: stock(values.float()))


@contextlib.contextmanager
def autocast(device: torch.device, dtype: torch.dtype) -> Iterator[None]:
    """Enters `torch.autocast`, and casts the experts that train only once in the block, as torch does a linear layer.

    So generation does not cast them for each token. The gradients of several passes are also summed in 16 bits, as they
    are in a sharded model, whose weights are gathered in that type.
    """
    outer = _casts.get()
    token = _casts.set({} if outer is None else outer)
    try:
        with torch.autocast(device.type, dtype):
            yield
    finally:
        _casts.reset(token)


def autocast_type(values: Tensor) -> torch.dtype | None:
    """Returns the type in which autocast now multiplies on the tensor's device, or None if it is off there."""
    device_type = values.device.type
    is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _with_cast_weights(
    module: nn.Module,
    names: list[str],
    stock: Callable[..., Any],
    hidden_states: Tensor,
    *arguments: Any,
    **keywords: Any,
) -> Any:
    if not (dtype := autocast_type(hidden_states)):
        return stock(hidden_states, *arguments, **keywords)
    weights: dict[str, Any] = module._parameters
    own = {name: weights[name] for name in names if name in weights}  # peft takes out those that it adapts
    weights.update({name: cast_once(weight, dtype) for name, weight in own.items()})
    try:
        return stock(hidden_states, *arguments, **keywords)
    finally:
        weights.update(own)


def cast_once(weight: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the weight in that type. One that trains is cast only once in a block of `autocast`."""
    casts = None if torch.compiler.is_compiling() else _casts.get()
    if casts is None or weight.dtype == dtype or not weight.requires_grad:
        return weight.to(dtype)
    if weight not in casts:
        with torch.enable_grad():  # a pass with gradients may follow one without
            casts[weight] = weight.to(dtype)
    return casts[weight]
