"""Chooses the weights of a frozen base that are held in 4 bits, and moves such a model to its device."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import is_conv1d, is_expert_stack
from train_entry.distributed.deferred import Deferred, replace_tensors, values_of
from train_entry.gc_settings import release_freed_memory
from train_entry.models.quantized.four_bits import Expansion, FourBits, expansion_of, joined_expansion
from train_entry.models.quantized.library import import_bitsandbytes
from train_entry.models.quantized.methods import is_four_bits


def quantizable(model: Any) -> dict[str, nn.Parameter]:
    """Returns the matrices of the linear layers and experts in the model's blocks.

    That leaves out the embeddings, every head, and the parts for images or sound. A stored run's base depends on this.
    """
    from train_entry.models.language.other_parts import other_parts

    others, in_body = tuple(f"{name}." for name in other_parts(model)), set(model.base_model.modules())
    return {
        f"{prefix}.{name}": weight
        for prefix, module in model.named_modules()
        if module in in_body and any(map(str.isdigit, prefix.split("."))) and not f"{prefix}.".startswith(others)
        for name, weight in module.named_parameters(recurse=False)
        if is_expert_stack(module, weight.shape)
        or (weight.ndim == 2 and (type(module) is nn.Linear or is_conv1d(module)))
    }


def published_four_bits(model: Any, quantization: Mapping[str, Any] | None) -> int:
    """Counts the weights that a checkpoint with this `quantization_config` has in 4 bits. It needs no weights."""
    from transformers.quantizers.quantizers_utils import should_convert_module

    if not (quantization and is_four_bits(quantization)):
        return 0
    skipped = quantization.get("llm_int8_skip_modules")
    return sum(
        weight.numel()
        for name, weight in quantizable(model).items()
        if weight.ndim == 2 and should_convert_module(name.removesuffix(".weight"), skipped)
    )


def quantize_base(model: Any) -> None:
    """Replaces the `quantizable` weights by their values in NF4, which take no memory until `move_model`.

    A base that was published in 4 bits keeps its publisher's choice of linear layers, and the codes of any experts.
    """
    import_bitsandbytes()
    is_published = any(map(_recipe_of, model.parameters()))
    replacements: dict[Tensor, Tensor] = {}
    for name, weight in quantizable(model).items():
        if not is_published or (weight.ndim == 3 and not joined_expansion(weight)):
            is_transposed = is_conv1d(model.get_submodule(name.rpartition(".")[0]))
            matrix = weight.detach().T if is_transposed else weight.detach()
            expansion = Expansion(functools.partial(_quantized, matrix), matrix.shape, weight.dtype, is_transposed)
            replacements[weight] = expansion.as_tensor()
    replace_tensors(model, lambda tensor: replacements.get(tensor, tensor))


def move_model(model: nn.Module, device: torch.device) -> Any:
    """Does `model.to(device)`, which would expand the weights that are in 4 bits. Deferred ones get their memory."""
    if any(map(_recipe_of, model.parameters())):
        replace_tensors(model, functools.partial(_placed, device=device))
        release_freed_memory()
    return model.to(device)


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    if expansion := _recipe_of(tensor):
        return expansion.held_on(device).as_tensor()
    return values_of(tensor).detach().to(device) if isinstance(tensor, Deferred) else tensor


def _recipe_of(weight: Tensor) -> Expansion | None:
    return expansion_of(weight) or joined_expansion(weight)


def _quantized(matrix: Tensor, device: torch.device) -> FourBits:
    return FourBits.quantized(values_of(matrix), device)
