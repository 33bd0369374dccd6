"""Which weights are gathered together, and which of their values each rank holds."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from train_entry.distributed.deferred import flat_range
from train_entry.distributed.ranks import Ranks

ALIGNMENT = 1024
"""Weights are cut only at multiples of this. An optimizer's kernel rounds the end of any other piece differently."""
_PRODUCTS = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention)


@dataclass(frozen=True)
class ShardRange:
    """Where a flat piece lies in the tensor that it is a part of."""

    shape: list[int]
    start: int


class Weight:
    """One parameter of the model. Its tensors stay the same objects however the model is cut."""

    placeholder: Tensor
    """What the model has while the weight is not gathered."""

    def __init__(self, parameter: nn.Parameter, places: Sequence[tuple[nn.Module, str]], device: torch.device) -> None:
        self.shape = parameter.shape
        self.places = places
        """Each module that has this weight, with the name that it has there."""
        self.piece = nn.Parameter(torch.empty(0, dtype=parameter.dtype, device=device), parameter.requires_grad)
        """This rank's range of the flattened weight, which the optimizer updates."""
        self.range = ShardRange(list(self.shape), 0)
        self.whole = nn.Parameter(torch.empty_like(self.piece), parameter.requires_grad)
        """What the forward pass uses, and autograd gives a gradient. It has memory only while it is gathered."""

    def put_in_model(self, tensor: Tensor) -> None:
        for module, name in self.places:
            module._parameters[name] = tensor  # type: ignore[assignment]

    def fill_from(self, source: Tensor) -> None:
        """Copies this rank's range of a whole tensor into the piece."""
        if count := self.piece.numel():
            self.piece.detach().copy_(flat_range(source, self.range.start, self.range.start + count))


class FlatWeights:
    """Weights of one type that all train or are all frozen, laid end to end and cut into equal parts for the ranks."""

    local: Tensor
    """This rank's part."""

    def __init__(self, weights: Sequence[Weight]) -> None:
        self.weights = weights
        self.is_trained = weights[0].piece.requires_grad
        sizes = [_round_up(weight.shape.numel(), ALIGNMENT) for weight in weights]
        *self._offsets, self._used = itertools.accumulate(sizes, initial=0)
        self.size = self._first = 0

    def cut(self, shards: Ranks) -> None:
        """Allocates this rank's part, as zeros, and points each weight's piece into it."""
        self.size = _round_up(self._used, ALIGNMENT * shards.world_size)
        count = self.size // shards.world_size
        self._first = shards.rank * count
        self.local = self.weights[0].piece.new_zeros(count)
        for weight, offset, piece in zip(self.weights, self._offsets, self.pieces_in(self.local), strict=True):
            weight.piece.grad, weight.piece.data = None, piece
            weight.range = ShardRange(list(weight.shape), max(0, self._first - offset))

    def pieces_in(self, local: Tensor) -> Iterator[Tensor]:
        """Yields each weight's range of a tensor that is laid out as this rank's part. Many are empty."""
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            start = offset - self._first
            yield local[max(0, start) : max(0, start + weight.shape.numel())]

    def wholes_in(self, flat: Tensor) -> Iterator[Tensor]:
        """Yields each weight's view of a tensor that is laid out as all the ranks' parts together."""
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            yield flat[offset : offset + weight.shape.numel()].view(weight.shape)


def weights_of(model: nn.Module, device: torch.device) -> dict[str, Weight]:
    """Returns a `Weight` with no memory for each parameter. A tied one comes once, under its first name."""
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
    return {name: Weight(each, places[each], device) for name, each in model.named_parameters()}


def flatten(weights: Sequence[Weight]) -> list[FlatWeights]:
    kinds: dict[tuple[torch.dtype, bool], list[Weight]] = defaultdict(list)
    for weight in weights:
        kinds[weight.piece.dtype, weight.piece.requires_grad].append(weight)
    return [FlatWeights(each) for each in kinds.values()]


def assign_fsdp_units(
    model: nn.Module, weights: Sequence[Weight]
) -> tuple[dict[nn.Module, list[Weight]], list[Weight]]:
    """Returns the matrices of each block, and all the other weights.

    The others are small, or are used outside the forward pass of one block, as a tied table or T5's position bias is.
    """
    blocks_with: dict[nn.Module, set[nn.Module]] = defaultdict(set)
    for block in _blocks(model):
        for module in block.modules():
            blocks_with[module].add(block)
    for module in _outside_blocks(model):
        blocks_with[module].add(model)
    adapters = {module for name, module in model.named_modules() if "lora_" in name}

    of_blocks: dict[nn.Module, list[Weight]] = defaultdict(list)
    rest: list[Weight] = []
    for weight in weights:
        modules = [module for module, _ in weight.places]
        first, *others = {block for module in modules for block in blocks_with[module]}
        is_matrix = len(weight.shape) > 1 and all(_multiplies(each) and each not in adapters for each in modules)
        (of_blocks[first] if is_matrix and not others and first is not model else rest).append(weight)
    return dict(of_blocks), rest


def are_rounded_by_autocast(weights: Sequence[Weight]) -> bool:
    """Tells whether gathering these weights in 16 bits changes nothing. Mamba's decay, say, is used in 32."""
    modules = (module for weight in weights for module, _ in weight.places)
    return all(isinstance(each, _PRODUCTS) or type(each).__name__ == "Conv1D" for each in modules)


def _multiplies(module: nn.Module) -> bool:
    """Tells whether the module's matrices are used only in its own forward pass, as tables often are not."""
    return not (isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.RNNBase) or "Norm" in type(module).__name__)


def _is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.Sequential)


def _is_block(parent: nn.Module, child: nn.Module) -> bool:
    return _is_list(parent) and type(child).forward is not nn.Module.forward


def _blocks(module: nn.Module) -> Iterator[nn.Module]:
    """Yields the members of the outermost lists of modules."""
    for child in module.children():
        yield from [child] if _is_block(module, child) else _blocks(child)


def _outside_blocks(module: nn.Module) -> Iterator[nn.Module]:
    yield module
    for child in module.children():
        if not _is_block(module, child):
            yield from _outside_blocks(child)


def _round_up(count: int, multiple: int) -> int:
    return -(-count // multiple) * multiple
