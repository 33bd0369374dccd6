"""The stored state of a model that its forward pass may change, such as batch normalisation's running statistics."""

from torch import Tensor, nn


class ModelBuffers:
    """The model's stored buffers. They are looked up at each use, since a forward pass may put new tensors there."""

    def __init__(self, model: nn.Module) -> None:
        stored = model.state_dict(keep_vars=True).keys()
        paths = [name.rpartition(".") for name, _ in model.named_buffers() if name in stored]
        self._places = [(model.get_submodule(module), name) for module, _, name in paths]

    def __bool__(self) -> bool:
        return bool(self._places)

    def tensors(self) -> list[Tensor]:
        return [getattr(module, name) for module, name in self._places]

    def snapshot(self) -> list[Tensor]:
        """Returns a copy of the values, for `restore`."""
        return [tensor.detach().clone() for tensor in self.tensors()]

    def restore(self, snapshot: list[Tensor]) -> None:
        for tensor, values in zip(self.tensors(), snapshot, strict=True):
            tensor.detach().copy_(values)
