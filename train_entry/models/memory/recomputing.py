"""Recomputes layers in the backward pass, and lets them keep their activations instead while there is room for those.

The graph is the same either way, and only the source of its saved tensors differs. So the choice changes no bit and no
collective, and each process makes its own, for each call of a layer.
"""

import contextlib
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from train_entry.config.loop import Train
from train_entry.distributed.forward_wrapping import staying_watched
from train_entry.errors import InputError
from train_entry.models.language.attention import same_attention_when_recomputing


def enable_recomputation(model: Any, config: Train) -> "Recomputation | None":
    """Applies `train.gradient_checkpointing`. Returns what chooses the layers, if the key leaves that to the memory."""
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"train.gradient_checkpointing: {type(model).__name__} does not support it.")
    # The re-entrant kind gives no gradients behind frozen embeddings.
    options: dict[str, Any] = {"use_reentrant": False, "context_fn": _same_pass_when_recomputing(model)}
    model.activation_checkpointing_enable(options)
    # The compiler could not trace the choice, and may give a recomputed layer other bits than a kept one.
    is_automatic = config.gradient_checkpointing is True and not config.compile
    recomputation = Recomputation(functools.partial(checkpoint, **options)) if is_automatic else None
    for stack in model.modules():
        layers = [child for child in stack.children() if isinstance(child, GradientCheckpointingLayer)]
        for layer in layers[config.recomputed_layers(len(layers)) :]:
            layer.gradient_checkpointing = False
        if recomputation:
            for layer in layers:
                layer._gradient_checkpointing_func = functools.partial(recomputation.call, layer)
    return recomputation


def _same_pass_when_recomputing(model: nn.Module) -> Callable[[], tuple[Any, Any]]:
    """Returns a `context_fn` under which a recomputation has the attention and the kernels of the first pass."""
    attention_contexts = same_attention_when_recomputing(model)

    @contextlib.contextmanager
    def around_pass(attention: Any, watched: set[nn.Module]) -> Iterator[None]:
        with attention, staying_watched(watched):
            yield

    def contexts() -> tuple[Any, Any]:
        watched: set[nn.Module] = set()
        first, again = attention_contexts()
        return around_pass(first, watched), around_pass(again, watched)

    return contexts


class Recomputation:
    """Calls a model's layers, and recomputes those whose activations would not fit in `room`."""

    def __init__(self, recompute: Callable[..., Any]) -> None:
        self.room: float | None = None
        """The bytes that layers may keep at one time. Until it is set, they are all recomputed, and measured."""
        self._recompute = recompute
        self._kept: weakref.WeakSet[_Activations] = weakref.WeakSet()
        """The activations that wait for a backward pass, which may be those of several forward passes."""
        self._most_bytes = 0
        self._input_with_most = 1
        """The numbers in the input of the call that saved `_most_bytes`."""

    def call(self, layer: nn.Module, forward: Callable[..., Any], *arguments: Any) -> Any:
        if not torch.is_grad_enabled():
            return forward(*arguments)
        input_size = next((each.numel() for each in arguments if isinstance(each, Tensor)), 1)
        activations = _Activations(layer)
        if self._has_room(input_size):
            self._kept.add(activations)
            output = activations.count_during(forward, *arguments)
        elif self.room is None or input_size > self._input_with_most:
            output = self._recompute(functools.partial(activations.count_during, forward), *arguments)
        else:
            return self._recompute(forward, *arguments)
        if activations.bytes > self._most_bytes:
            self._most_bytes, self._input_with_most = activations.bytes, max(1, input_size)
        return output

    def _has_room(self, input_size: int) -> bool:
        """Tells whether this layer fits beside the kept ones, and a later one as well while that is recomputed."""
        if self.room is None or not self._most_bytes:
            return False
        # Attention's scores grow with the square of the length.
        expected = self._most_bytes * max(1, input_size / self._input_with_most) ** 2
        return sum(each.bytes for each in self._kept) + 2 * expected <= self.room


class _Activations:
    """The size of what one call of a layer saves for the backward pass. Autograd holds it as long as it holds that."""

    def __init__(self, layer: nn.Module) -> None:
        self.bytes = 0
        self._layer = layer

    def count_during(self, forward: Callable[..., Any], *arguments: Any) -> Any:
        """Calls `forward`, and hands each saved tensor on to the hooks around it, such as those of `checkpoint`."""
        outer = torch._C._autograd._top_saved_tensors_default_hooks(False)
        pack, unpack = outer or (_pack, _unpack)
        seen: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

        def count_and_pack(tensor: Tensor) -> Any:
            if not seen:  # not sooner, since a sharded layer gets its weights inside the call
                seen.update(weight.untyped_storage() for weight in self._layer.parameters())
            if tensor.layout == torch.strided and (storage := tensor.untyped_storage()) not in seen:
                seen.add(storage)
                self.bytes += storage.nbytes()
            return pack(tensor)

        self.bytes = 0
        with torch.autograd.graph.saved_tensors_hooks(count_and_pack, unpack):
            return forward(*arguments)


def _pack(tensor: Tensor) -> tuple[Tensor, int]:
    return tensor.detach(), tensor._version  # an output would otherwise refer to itself, and never be freed


def _unpack(packed: tuple[Tensor, int]) -> Tensor:
    """Makes the check that autograd leaves out where there are hooks."""
    tensor, version = packed
    if tensor._version != version:
        raise InputError("The model changes a layer's activations in place. Set train.gradient_checkpointing: all.")
    return tensor
