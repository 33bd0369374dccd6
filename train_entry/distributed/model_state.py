"""The tensors of a model that checkpoints store and that ranks send to each other."""

from dataclasses import dataclass

from torch import Tensor, nn

from train_entry.distributed.sharding.layout import ShardRange
from train_entry.distributed.sharding.weights import local_piece, sharded_weight
from train_entry.distributed.tensor_header import check_can_be_stored
from train_entry.errors import InputError


@dataclass(frozen=True)
class ModelState:
    """A model's parameters and stored buffers, by name. A tied weight comes once, under its first name."""

    model: nn.Module
    has_frozen_base: bool = False
    """Whether every process loads the frozen weights by itself, as under LoRA. They are then no part of the state."""

    def tensors(self) -> dict[str, Tensor]:
        """Returns the model's own tensors, or this rank's pieces of those that are sharded."""
        return {name: local_piece(tensor) for name, tensor in self._whole_tensors().items()}

    def shard_ranges(self) -> dict[str, ShardRange]:
        """Returns where each piece among `tensors` lies in its weight."""
        weights = {name: sharded_weight(tensor) for name, tensor in self._whole_tensors().items()}
        return {name: weight.range for name, weight in weights.items() if weight}

    def is_base_weight(self, tensor: Tensor) -> bool:
        """Tells whether one of the model's tensors belongs to the frozen base."""
        return self.has_frozen_base and isinstance(tensor, nn.Parameter) and not tensor.requires_grad

    def check_types(self) -> None:
        """Refuses a tensor that no checkpoint can hold, and a weight whose gradient cannot be summed."""
        for name, tensor in self._whole_tensors().items():
            check_can_be_stored(f"The model's {name}", tensor)
            if tensor.requires_grad and (tensor.is_complex() or tensor.element_size() == 1):
                advice = "Keep it as real numbers, and use torch.view_as_complex" if tensor.is_complex() else "Widen it"
                raise InputError(
                    f"The weight {name} is of type {tensor.dtype}, which cannot train. {advice}, or freeze it."
                )

    def _whole_tensors(self) -> dict[str, Tensor]:
        unique: dict[int, tuple[str, Tensor]] = {}
        for name, tensor in self.model.state_dict(keep_vars=True).items():
            if not self.is_base_weight(tensor):
                unique.setdefault(id(tensor), (name, tensor))
        return dict(unique.values())
