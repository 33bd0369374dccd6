"""The model's and optimizer's tensors as one safetensors file in memory."""

import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor, nn

from train_entry.errors import InputError

_DTYPES = {
    torch.float64: "F64",
    torch.int64: "I64",
    torch.float32: "F32",
    torch.int32: "I32",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.int16: "I16",
    torch.int8: "I8",
    torch.uint8: "U8",
    torch.bool: "BOOL",
}


def model_tensors(model: nn.Module) -> dict[str, Tensor]:
    """Parameters and stored buffers. Tied ones come once."""
    unique: dict[int, tuple[str, Tensor]] = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        unique.setdefault(id(tensor), (name, tensor))
    return dict(unique.values())


class Snapshot:
    """The only extra copy of the state. The loop stands still just to fill it, and it is uploaded as it lies.

    safetensors' own writer would copy everything a second time, so the file is laid out here.
    """

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._weights: list[Tensor] = []

    def take(self, model: nn.Module, optimizer: torch.optim.Optimizer) -> tuple[memoryview, Any]:
        """The file, valid until the next call, and the optimizer's state with names in place of its tensors."""
        tensors = {f"model/{name}": tensor for name, tensor in model_tensors(model).items()}
        layout = _extract(optimizer.state_dict(), "optimizer", tensors)
        entries, end = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps all aligned
            offsets = [end, end := end + tensor.nbytes]
            entries[name] = {"dtype": _DTYPES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header

        self._weights = []
        if len(self._buffer) != len(header) + end:
            self._buffer = torch.empty(0, dtype=torch.uint8)  # frees the old one first
            # NumPy asks the kernel for huge pages, which makes the first copy several times quicker.
            self._buffer = torch.from_numpy(np.empty(len(header) + end, dtype=np.uint8))
        file = self._buffer.numpy().data
        file[: len(header)] = header
        data = self._buffer[len(header) :]
        for name, entry in entries.items():
            source = tensors[name].detach()
            copy = data[slice(*entry["data_offsets"])].view(source.dtype).view(source.shape).copy_(source)
            if name.startswith("model/") and tensors[name].requires_grad:
                self._weights.append(copy)
        return file, layout

    def is_finite(self) -> bool:
        return all(
            bool(bound.isfinite()) for weights in self._weights if weights.numel() for bound in weights.aminmax()
        )


def restore(model: nn.Module, optimizer: torch.optim.Optimizer, file: bytes, layout: Any) -> None:
    stored = safetensors.torch.load(file)
    own = {f"model/{name}": tensor for name, tensor in model_tensors(model).items()}
    for name in own.keys() | {name for name in stored if name.startswith("model/")}:
        if name not in stored or name not in own or stored[name].shape != own[name].shape:
            raise InputError(f"The checkpoint does not fit the model at {name}. Restore the code, or use --overwrite.")
        own[name].detach().copy_(stored[name])
    optimizer.load_state_dict(_insert(layout, stored))


def _extract(value: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """JSON has no tensors, tuples or integer keys, so each is tagged."""
    if isinstance(value, Tensor):
        tensors[name] = value
        return {"tensor": name}
    if isinstance(value, Mapping):
        return {"dict": [[key, _extract(item, f"{name}/{key}", tensors)] for key, item in value.items()]}
    if isinstance(value, list | tuple):
        items = [_extract(item, f"{name}/{index}", tensors) for index, item in enumerate(value)]
        return {"tuple": items} if isinstance(value, tuple) else items
    return value


def _insert(layout: Any, tensors: Mapping[str, Tensor]) -> Any:
    match layout:
        case {"tensor": name}:
            return tensors[name].clone()
        case {"dict": pairs}:
            return {key: _insert(item, tensors) for key, item in pairs}
        case {"tuple": items}:
            return tuple(_insert(items, tensors))
        case list():
            return [_insert(item, tensors) for item in layout]
    return layout
