"""The stored state of a model that its forward pass may change, such as batch normalisation's running statistics."""

import torch
from torch import Tensor, nn

from train_entry.distributed.ranks import Ranks


class ModelBuffers:
    """The model's stored buffers. They are looked up at each use, since a forward pass may put new tensors there."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict(keep_vars=True).keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in stored]
        self._places = [(model.get_submodule(module), name) for module, _, name in paths]

    def tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def snapshot(self) -> list[Tensor]:
        """Returns a copy of the values, for `restore`."""
        return [tensor.detach().clone() for tensor in self.tensors()]

    def restore(self, snapshot: list[Tensor]) -> None:
        for tensor, values in zip(self.tensors(), snapshot, strict=True):
            tensor.detach().copy_(values)

    def broadcast(self, ranks: Ranks) -> None:
        """Gives every rank the values of rank 0, in one collective."""
        if ranks.world_size == 1 or not (tensors := [tensor.detach() for tensor in self.tensors()]):
            return
        packed = torch.cat([tensor.to(tensors[0].device).reshape(-1).view(torch.uint8) for tensor in tensors])
        ranks.broadcast([packed])
        for tensor, values in zip(tensors, packed.split([tensor.nbytes for tensor in tensors]), strict=True):
            tensor.copy_(values.clone().view(tensor.dtype).view(tensor.shape))
