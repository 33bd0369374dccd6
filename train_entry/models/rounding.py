"""Holds and stores in bf16 the matrices that autocast rounds to it anyway, which changes no result of a bf16 run."""

import contextlib
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import is_conv1d, is_expert_stack
from train_entry.distributed.deferred import Deferred, deferring_weights, replace_tensors, values_of
from train_entry.models.sources import ModelSource


def rounded_names(model: nn.Module) -> set[str]:
    """Names the matrices of linear layers and experts. One that an embedding shares is used in 32 bits there."""
    places = [
        (f"{prefix}.{name}".lstrip("."), weight, _is_multiplied(module, weight))
        for prefix, module in model.named_modules(remove_duplicate=False)
        for name, weight in module.named_parameters(recurse=False)
    ]
    used_in_full = {id(weight) for _, weight, is_multiplied in places if not is_multiplied}
    return {name for name, weight, _ in places if id(weight) not in used_in_full}


def with_rounded_matrices(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns the tensors of the model's state dict, with its matrices in bf16. The copies take no device memory."""
    names, copies = rounded_names(model), {}
    for name in names & tensors.keys():
        rounded = tensors[name].to(torch.bfloat16)
        copies[name] = rounded if isinstance(rounded, Deferred) else rounded.cpu()
    return tensors | copies


def load_for_inference(source: ModelSource, cls: Any, rounded_on: torch.device | None) -> tuple[Any, dict[str, Any]]:
    """Returns what `source.load_model` does in fp32 or, with `rounded_on`, the model on that device with bf16 matrices.

    Those are read one at a time, so the whole model is never in memory in fp32. It can then run only under autocast.
    """
    with deferring_weights() if rounded_on else contextlib.nullcontext():
        model, loading_info = source.load_model(cls, dtype=torch.float32)
    if rounded_on:
        _place_rounded(model, rounded_on)
    return model, loading_info


def _place_rounded(model: nn.Module, device: torch.device) -> None:
    rounded = set(map(model.get_parameter, rounded_names(model)))

    def placed(tensor: Tensor) -> Tensor:
        return values_of(tensor).detach().to(torch.bfloat16 if tensor in rounded else tensor.dtype).to(device)

    replace_tensors(model, placed)


def _is_multiplied(module: nn.Module, weight: Tensor) -> bool:
    is_linear = isinstance(module, nn.Linear) or is_conv1d(module)
    return (is_linear and weight.ndim == 2) or is_expert_stack(module, weight.shape)
