"""Assigns a model's weights to units, and gives each rank its range of every unit's flattened weights."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from train_entry.distributed.autocasting import is_conv1d, is_expert_stack
from train_entry.distributed.deferred import flat_range
from train_entry.distributed.gradients.buffer import round_up
from train_entry.distributed.ranks import Ranks

ALIGNMENT = 1024
"""Pieces begin at multiples of this. An optimizer's vectorized kernel rounds the tail of other pieces differently."""
_AUTOCAST_MODULES = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.MultiheadAttention)


@dataclass(frozen=True)
class ShardRange:
    """The shape of a whole tensor, and the index in its flattened values at which this rank's piece starts."""

    shape: list[int]
    start: int


class ShardedWeight:
    """One parameter of a sharded model. Its tensors stay the same objects when it is sharded for another group."""

    placeholder: Tensor
    """The tensor that stands in the model while the weight is not gathered."""

    def __init__(self, parameter: nn.Parameter, places: Sequence[tuple[nn.Module, str]], device: torch.device) -> None:
        self.shape = parameter.shape
        self.places = places
        """Each module that has this weight, with the name that it has there."""
        self.piece = nn.Parameter(torch.empty(0, dtype=parameter.dtype, device=device), parameter.requires_grad)
        """This rank's range of the flattened weight, which the optimizer updates."""
        self.range = ShardRange(list(self.shape), 0)
        self.whole = nn.Parameter(torch.empty_like(self.piece), parameter.requires_grad)
        """The parameter that the forward and backward passes use. It has memory only while it is gathered."""

    def put_in_model(self, tensor: Tensor) -> None:
        for module, name in self.places:
            module._parameters[name] = tensor  # type: ignore[assignment]

    def fill_from(self, source: Tensor) -> None:
        """Copies this rank's range of a whole tensor into the piece."""
        if count := self.piece.numel():
            self.piece.detach().copy_(flat_range(source, self.range.start, self.range.start + count))


class FlatWeights:
    """Weights that are flattened into one tensor, of which each rank holds an equal part, as in FSDP's flat parameter.

    They have one dtype, are gathered in one, and either all train or all are frozen.
    """

    local: Tensor
    """This rank's part."""

    def __init__(self, weights: Sequence[ShardedWeight], gathered_dtype: torch.dtype) -> None:
        self.weights = weights
        self.gathered_dtype = gathered_dtype
        self.is_trained = weights[0].piece.requires_grad
        sizes = [round_up(weight.shape.numel(), ALIGNMENT) for weight in weights]
        *self._offsets, self._used = itertools.accumulate(sizes, initial=0)
        self.size = self._local_start = 0

    def allocate(self, shards: Ranks) -> None:
        """Allocates this rank's part, as zeros, and points each weight's piece into it."""
        self.size = round_up(self._used, ALIGNMENT * shards.world_size)
        count = self.size // shards.world_size
        self._local_start = shards.rank * count
        self.local = self.weights[0].piece.new_zeros(count)
        for weight, offset, piece in zip(self.weights, self._offsets, self.pieces_in(self.local), strict=True):
            weight.piece.grad, weight.piece.data = None, piece
            weight.range = ShardRange(list(weight.shape), max(0, self._local_start - offset))

    def pieces_in(self, local: Tensor) -> Iterator[Tensor]:
        """Yields each weight's range of a tensor that is laid out as this rank's part. Many are empty."""
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            start = offset - self._local_start
            yield local[max(0, start) : max(0, start + weight.shape.numel())]

    def wholes_in(self, flat: Tensor) -> Iterator[Tensor]:
        """Yields each weight's view of a tensor that is laid out as all the ranks' parts together."""
        for weight, offset in zip(self.weights, self._offsets, strict=True):
            yield flat[offset : offset + weight.shape.numel()].view(weight.shape)


def collect_weights(model: nn.Module, device: torch.device) -> dict[str, ShardedWeight]:
    """Returns a `ShardedWeight` with no memory for each parameter. A tied one comes once, under its first name."""
    places: dict[nn.Parameter, list[tuple[nn.Module, str]]] = defaultdict(list)
    for module in model.modules():
        for name, parameter in module.named_parameters(recurse=False, remove_duplicate=False):
            places[parameter].append((module, name))
    return {name: ShardedWeight(each, places[each], device) for name, each in model.named_parameters()}


def group_into_flats(weights: Sequence[ShardedWeight], autocast_dtype: torch.dtype | None) -> list[FlatWeights]:
    """Returns a `FlatWeights` for each kind of weight. Those that autocast would round are gathered in its dtype."""
    kinds: dict[tuple[torch.dtype, torch.dtype, bool], list[ShardedWeight]] = defaultdict(list)
    for weight in weights:
        gathered_dtype = autocast_dtype if autocast_dtype and _is_rounded_by_autocast(weight) else weight.piece.dtype
        kinds[gathered_dtype, weight.piece.dtype, weight.piece.requires_grad].append(weight)
    return [FlatWeights(each, gathered_dtype) for (gathered_dtype, *_), each in kinds.items()]


def assign_units(
    model: nn.Module, weights: Sequence[ShardedWeight]
) -> tuple[dict[nn.Module, list[ShardedWeight]], list[ShardedWeight]]:
    """Returns the matrices of each block, and all the other weights.

    The others are small, or are used outside the forward pass of one block, as a tied table or T5's position bias is.
    """
    blocks_with: dict[nn.Module, set[nn.Module]] = defaultdict(set)
    for module, block in _modules_with_blocks(model, model):
        blocks_with[module].add(block)
    adapters = {module for name, module in model.named_modules() if "lora_" in name}

    of_blocks: dict[nn.Module, list[ShardedWeight]] = defaultdict(list)
    outer: list[ShardedWeight] = []
    for weight in weights:
        modules = [module for module, _ in weight.places]
        first, *others = {block for module in modules for block in blocks_with[module]}
        is_matrix = len(weight.shape) > 1 and all(
            _uses_matrices_only_in_forward(each) and each not in adapters for each in modules
        )
        (of_blocks[first] if is_matrix and not others and first is not model else outer).append(weight)
    return dict(of_blocks), outer


def _is_rounded_by_autocast(weight: ShardedWeight) -> bool:
    """Tells whether autocast would use the weight in 16 bits. Mamba's decay and some routers are used in 32."""
    return weight.piece.dtype != torch.float64 and all(
        isinstance(module, _AUTOCAST_MODULES) or is_conv1d(module) or is_expert_stack(module, weight.shape)
        for module, _ in weight.places
    )


def _uses_matrices_only_in_forward(module: nn.Module) -> bool:
    """Tells whether the module's matrices can be freed after its forward pass. Embeddings are often used elsewhere."""
    return not (isinstance(module, nn.Embedding | nn.EmbeddingBag | nn.RNNBase) or "Norm" in type(module).__name__)


def _modules_with_blocks(module: nn.Module, model: nn.Module) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Yields each module with its block, which is a member of an outermost list of modules, or else with `model`."""
    yield module, model
    for child in module.children():
        if isinstance(module, nn.ModuleList | nn.Sequential) and type(child).forward is not nn.Module.forward:
            yield from ((each, child) for each in child.modules())
        else:
            yield from _modules_with_blocks(child, model)
