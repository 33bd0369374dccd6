"""Loads an FP8, MXFP4 or bitsandbytes checkpoint as an ordinary model, with the same weights on every device.

transformers would keep such weights as they are on a GPU, and fetch kernels for them from the hub. Its option
`dequantize` computes every weight at once, so each process of a sharded run would hold the whole model. It also guesses
the size of an FP8 block, wrongly where a matrix ends in a partial one.
"""

import functools
import json
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from train_entry.distributed.deferred import Deferred, Recipe, is_deferring, values_of
from train_entry.models.quantized.four_bits import Expansion, FourBits

_DESCRIPTION = ".quant_state.bitsandbytes__"
_FOUR_BIT_PARTS = ("absmax", "quant_map", "nested_absmax", "nested_quant_map")
_FP8_BLOCK = (128, 128)
_FP4_MAGNITUDES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


@dataclass(frozen=True)
class _Expanded:
    """A weight that is computed when transformers reads it, which it does by indexing, as with a file's tensor."""

    shape: Sequence[int]
    dtype: torch.dtype
    compute: Callable[[], Tensor]

    def __getitem__(self, index: Any) -> Tensor:
        meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
        # While weights are deferred, this only records the copy.
        values = torch.empty(self.shape, dtype=self.dtype, device="cpu")
        return values.copy_(Deferred(meta, values.device, Recipe(self.compute)))[index]


@dataclass(frozen=True)
class _InFourBits:
    """A weight that stays in 4 bits if transformers reads it while weights are deferred."""

    expansion: Expansion

    def __getitem__(self, index: Any) -> Tensor:
        weight = self.expansion.as_tensor()
        return (weight if is_deferring() else values_of(weight).contiguous())[index]


def expanded_weights(
    stored_tensors: Mapping[str, Any], quantization: Mapping[str, Any], dtype: torch.dtype, transposed: Collection[str]
) -> dict[str, Any]:
    """Returns the state dict that the checkpoint would have without quantisation. It reads no matrix yet.

    `stored_tensors` has safetensors' handle of each tensor, or one that gives it deferred.
    `transposed` names the model's Conv1D layers, whose weights bitsandbytes stores as those of linear layers.
    """
    weights = dict(stored_tensors)
    in_four_bits = _take_four_bits(weights, dtype, transposed)
    for name, stored in list(weights.items()):
        if name.endswith("_blocks") and (plain := name.removesuffix("_blocks")) + "_scales" in weights:
            experts, rows, blocks, block_bytes = stored.get_shape()
            compute = functools.partial(_from_mxfp4, weights.pop(name)[...], weights.pop(f"{plain}_scales")[...], dtype)
            weights[plain] = _Expanded((experts, 2 * blocks * block_bytes, rows), dtype, compute)
        elif scale := next((each for each in _scale_names(name, stored) if each in weights), None):
            if stored.get_dtype() in ("I8", "U8"):
                raise ValueError(f"{name} has a scale, and is stored as {stored.get_dtype()} and not as FP8.")
            block = quantization.get("weight_block_size", _FP8_BLOCK)
            compute = functools.partial(_from_fp8, stored[...], weights.pop(scale)[...], block)
            weights[name] = _Expanded(stored.get_shape(), dtype, compute)
    for name, stored in weights.items():
        if not isinstance(stored, _Expanded) and stored.get_dtype().startswith("F8"):
            raise ValueError(f"{name} is stored as FP8, and has no scale.")
    return weights | in_four_bits


def _take_four_bits(weights: dict[str, Any], dtype: torch.dtype, transposed: Collection[str]) -> dict[str, _InFourBits]:
    """Takes bitsandbytes' matrices out of `weights`, with their scales and descriptions."""
    taken = {}
    for key in [key for key in weights if _DESCRIPTION in key]:
        name = key.partition(_DESCRIPTION)[0]
        keys = [key, *(f"{name}.{part}" for part in _FOUR_BIT_PARTS if f"{name}.{part}" in weights)]
        parts = {each: weights.pop(each)[...] for each in keys}
        codes, description = weights.pop(name)[...], json.loads(bytes(parts[key].tolist()))
        _check_sizes(name, codes, parts, description)
        read, shape = functools.partial(_from_four_bits, codes, parts), tuple(description["shape"])
        is_transposed = any(f"{layer}.weight".endswith(name) for layer in transposed)
        taken[name] = _InFourBits(Expansion(read, shape, dtype, is_transposed))
    return taken


def _check_sizes(name: str, codes: Tensor, parts: Mapping[str, Tensor], description: Mapping[str, Any]) -> None:
    """Refuses a matrix whose codes or scales do not fit its shape, since the kernels would read past their ends."""
    block = description["blocksize"]
    blocks = math.ceil(math.prod(description["shape"]) / block)
    expected = {"absmax": blocks}
    if nested_block := description.get("nested_blocksize"):
        expected |= {"nested_absmax": math.ceil(blocks / nested_block), "nested_quant_map": 256}
    found = {part: len(parts.get(f"{name}.{part}", ())) for part in expected}
    if found != expected or math.ceil(2 * codes.nbytes / block) != blocks:
        raise ValueError(f"{name} is stored in 4 bits, and its codes or scales do not fit its shape.")


def _scale_names(name: str, stored: Any) -> list[str]:
    """Returns the names that publishers give a weight's scale. Beside a wider weight, `scale` is the model's own."""
    module, _, last = name.rpartition(".")
    has_8_bits = last == "weight" and stored.get_dtype().startswith(("F8", "I8", "U8"))
    return [f"{name}_scale_inv", *([f"{module}.scale", f"{module}.qscale_weight"] if has_8_bits else [])]


def _from_four_bits(codes: Tensor, parts: Mapping[str, Tensor], device: torch.device) -> FourBits:
    return FourBits.stored(values_of(codes), parts, device)


def _from_fp8(codes: Tensor, scales: Tensor, block: Sequence[int] | None) -> Tensor:
    """Multiplies each block of a matrix, or of a stack of matrices, by its scale. The last blocks may be partial."""
    codes, scales = values_of(codes), values_of(scales)
    scales = _powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    if scales.ndim < 2:  # one for each matrix
        scales = scales[..., None, None]
    for axis, stated in zip((-2, -1), block or (None, None), strict=True):
        size, count = codes.shape[axis], scales.shape[axis]
        # A checkpoint may scale some of its matrices by rows or as a whole, whatever block its config states.
        length = stated if stated and count == -(-size // stated) else size // count
        scales = scales.repeat_interleave(length, axis).narrow(axis, 0, size)
    return codes.float().mul_(scales)


def _from_mxfp4(blocks: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the experts' matrices, (experts, inputs, outputs), from `blocks` of (experts, outputs, blocks, 16).

    A byte holds two numbers, the first in its low four bits. Each block of 32 has a power of two for its scale.
    """
    numbers = torch.tensor([*_FP4_MAGNITUDES, *(-each for each in _FP4_MAGNITUDES)])
    pairs = torch.cartesian_prod(numbers, numbers).flip(1)
    matrices = (
        (pairs[codes.int()].flatten(-2) * _powers_of_two(exponents)[..., None]).flatten(-2).T.to(dtype)
        for codes, exponents in zip(values_of(blocks), values_of(scales), strict=True)
    )
    return torch.stack(list(matrices))


def _powers_of_two(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()
