"""Lets weights that train in fp32 work beside frozen ones in bf16, with or without autocast."""

from typing import Any

import torch
from torch import Tensor, nn


def keep_trained_weights_in_fp32(model: nn.Module) -> None:
    """Casts the weights that train to fp32, and has each layer cast its input to the type of its own weights."""
    if all(weight.dtype == torch.float32 for weight in model.parameters()):
        return
    from peft.tuners.trainable_tokens import TrainableTokensLayer

    for weight in model.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    for module in model.modules():
        # A norm of the model's own does its own casts, and its output meets one of these layers.
        if isinstance(module, nn.Linear | nn.LayerNorm | TrainableTokensLayer):
            module.register_forward_pre_hook(_cast_input)


def _cast_input(module: Any, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    first = inputs[0] if inputs else None
    if module.weight is None or not (isinstance(first, Tensor) and first.is_floating_point()):
        return None
    if isinstance(module, nn.Linear) and torch.is_autocast_enabled(first.device.type):
        return None
    return first.to(module.weight.dtype), *inputs[1:]
