"""Weights that are held in bitsandbytes' 4 bits, and expanded for each product.

Such a weight is a `Deferred` tensor in an ordinary layer, so peft, the kernels and the merge take it as any other.
Its views and casts are deferred too, so the backward pass keeps no expanded copy. bitsandbytes' own layer is not used:
on a CPU with AVX-512 bf16 its first pass in eval mode repacks the weight, and every later gradient is wrong.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Self

import torch
from torch import Tensor
from torch.nn import functional

from train_entry.distributed.deferred import Copy, Deferred, Recipe
from train_entry.errors import InputError
from train_entry.models.quantized.library import import_bitsandbytes

BLOCK = 64
_LARGEST_BLOCK = 4096
_BLOCKS_AT_ONCE = {"cpu": 2**12, "cuda": 2**20}
"""Quantising takes several copies of its input. On a CPU, these then stay in the cache."""


@dataclass(frozen=True)
class FourBits:
    """A tensor's codes, two to a byte, and the scale of each block of them. The last block is padded."""

    codes: Tensor
    scales: Tensor
    shape: torch.Size
    block: int = BLOCK
    kind: str = "nf4"

    @classmethod
    def quantized(cls, values: Tensor, device: torch.device) -> Self:
        """Returns the values in NF4, on that device.

        They are rounded to bf16 first, so that a run's base is the same in whichever precision it is loaded.
        """
        quantize, flat = import_bitsandbytes().functional.quantize_4bit, values.detach().reshape(-1)
        blocks, at_once = -(-len(flat) // BLOCK), _BLOCKS_AT_ONCE.get(device.type, _BLOCKS_AT_ONCE["cpu"])
        codes = torch.empty(blocks * BLOCK // 2, dtype=torch.uint8, device=device)
        scales = torch.empty(blocks, dtype=torch.float32, device=device)
        parts = flat.split(at_once * BLOCK), codes.split(at_once * BLOCK // 2), scales.split(at_once)
        for part, its_codes, its_scales in zip(*parts, strict=True):
            rounded = _padded(part.to(device, torch.bfloat16), BLOCK)
            quantize(rounded, absmax=its_scales, out=its_codes[:, None], blocksize=BLOCK, quant_type="nf4")
        return cls(codes, scales, values.shape)

    @classmethod
    def stored(cls, codes: Tensor, parts: Mapping[str, Tensor], device: torch.device) -> Self:
        """Returns a checkpoint's tensor, on that device. `parts` has its scales and its description, by their names."""
        library = import_bitsandbytes().functional
        state = library.QuantState.from_dict(dict(parts), torch.device("cpu"))
        scales = state.absmax
        if state.nested:  # the scales are themselves quantised
            scales = library.dequantize_blockwise(scales, state.state2) + state.offset
        codes = _padded(codes.reshape(-1).view(torch.uint8), state.blocksize // 2).to(device, copy=True)
        return cls(codes, scales.to(device, torch.float32, copy=True), state.shape, state.blocksize, state.quant_type)

    def to(self, device: torch.device) -> Self:
        return replace(self, codes=self.codes.to(device), scales=self.scales.to(device))

    def expanded(self, dtype: torch.dtype) -> Tensor:
        blocks = len(self.scales), self.block
        values: Tensor = torch.ops.bitsandbytes.dequantize_4bit.default(
            self.codes, self.scales, self.block, self.kind, blocks, dtype
        )
        return values.resize_(self.shape)


@dataclass(frozen=True)
class Expansion:
    """The recipe of a weight in 4 bits. Until it is `held_on` a device, each use reads or quantises it again."""

    read: Callable[[torch.device], FourBits]
    shape: tuple[int, ...]
    """That of the quantised tensor."""
    dtype: torch.dtype
    is_transposed: bool = False
    """Whether the weight is that tensor's transpose, as in GPT-2's layers."""
    device: torch.device = torch.device("cpu")  # noqa: RUF009

    def __call__(self) -> Tensor:
        values = self.read(self.device).expanded(self.dtype)
        return values.T if self.is_transposed else values

    def held_on(self, device: torch.device) -> Self:
        return replace(self, read=self.read(device).to, device=device)

    def as_tensor(self) -> Deferred:
        meta = torch.empty(self.shape, dtype=self.dtype, device="meta")
        return Deferred(meta.T if self.is_transposed else meta, self.device, Recipe(self))


def expansion_of(weight: Tensor) -> Expansion | None:
    """Returns the recipe of a weight that is in 4 bits. One that was changed, or is a part of another, has none."""
    if isinstance(weight, Deferred) and weight.is_whole and isinstance(weight.recipe.make, Expansion):
        return weight.recipe.make
    return None


def joined_expansion(weight: Tensor) -> Expansion | None:
    """Returns the recipe of a stack of experts that transformers has joined from a checkpoint's matrices in 4 bits."""
    if weight.ndim != 3 or not (pieces := _pieces(weight)):
        return None
    return Expansion(functools.partial(_joined, pieces, weight.shape), weight.shape, weight.dtype)


def _pieces(tensor: Tensor) -> list[Expansion]:
    """Returns the weights in 4 bits whose blocks, end to end, are the tensor's values. Any other tensor has none."""
    if whole := expansion_of(tensor):
        return [] if whole.is_transposed or tensor.numel() % _LARGEST_BLOCK else [whole]
    if not (isinstance(tensor, Deferred) and tensor.is_whole and isinstance(copy := tensor.recipe.make, Copy)):
        return []
    if copy.func.overloadpacket not in (torch.ops.aten.stack, torch.ops.aten.cat):
        return []
    sources, *rest = copy.arguments
    turns = math.prod(tensor.shape[: rest[0] if rest else copy.keywords.get("dim", 0)])
    of_sources = list(map(_pieces, sources))
    if not all(pieces and len(pieces) % turns == 0 for pieces in of_sources):
        return []
    return [
        piece
        for turn in range(turns)
        for pieces in of_sources
        for piece in pieces[len(pieces) // turns * turn : len(pieces) // turns * (turn + 1)]
    ]


def _joined(pieces: Sequence[Expansion], shape: torch.Size, device: torch.device) -> FourBits:
    parts = [piece.read(device) for piece in pieces]
    if len({(part.block, part.kind) for part in parts}) > 1:
        raise InputError("The base's experts are stored in several kinds of 4 bits. Set model.dtype: bf16.")
    codes, scales = torch.cat([part.codes for part in parts]), torch.cat([part.scales for part in parts])
    return replace(parts[0], codes=codes, scales=scales, shape=shape)


def _padded(flat: Tensor, multiple: int) -> Tensor:
    return functional.pad(flat, (0, missing)) if (missing := -len(flat) % multiple) else flat
