"""A checkpoint's safetensors file, written and read with no spare copy of its tensors.

The safetensors library would copy every tensor once more to write a file, and can read one only from a local disk or
from memory as a whole. The format is an 8-byte length, a JSON header of that length, and the tensors' bytes.
"""

import hashlib
import json
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from train_entry.storage import Location

_DTYPE_NAMES = {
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
_DTYPES = {name: dtype for dtype, name in _DTYPE_NAMES.items()}
_LONGEST_HEADER = 100_000_000


class Snapshot:
    """A copy of the state, laid out as the file. The loop stands still only to fill it, and it is uploaded as it is."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._trained_weights: list[Tensor] = []

    def take(self, tensors: Mapping[str, Tensor]) -> memoryview:
        """Copies the tensors, and returns the file's content. That is valid until the next call."""
        entries, end = {}, 0
        for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps all aligned
            offsets = [end, end := end + tensor.nbytes]
            entries[name] = {"dtype": _DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        header = json.dumps(entries).encode()
        header += b" " * (-len(header) % 8)
        header = len(header).to_bytes(8, "little") + header

        self._trained_weights = []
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
            if tensors[name].requires_grad:
                self._trained_weights.append(copy)
        return file

    def is_finite(self) -> bool:
        """Returns whether the copied weights hold no NaN or infinity."""
        return all(
            bool(bound.isfinite()) for weight in self._trained_weights if weight.numel() for bound in weight.aminmax()
        )


@dataclass(frozen=True)
class TensorSpec:
    """The type and shape of a stored tensor. The type has its name in the safetensors format."""

    dtype: str
    shape: list[int]

    @classmethod
    def of(cls, tensor: Tensor) -> Self:
        return cls(_DTYPE_NAMES[tensor.dtype], list(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device=device)


class DamagedFile(Exception):
    """The file is no whole safetensors file."""


class TensorReader:
    """Reads a file once, from its start to its end, into tensors that exist already, and hashes it on the way."""

    def __init__(self, file: Location, size: int) -> None:
        """Reads the header. Raises `DamagedFile` unless it describes a file of `size` bytes."""
        self._chunks = file.chunks()
        self._unread = memoryview(b"")
        self._hasher = hashlib.sha256()
        header_length = int.from_bytes(b"".join(self._take(8)), "little")
        if header_length > min(size, _LONGEST_HEADER):
            raise DamagedFile
        header = b"".join(self._take(header_length))
        try:
            entries = sorted(json.loads(header).items(), key=lambda item: item[1]["data_offsets"])
            self.specs = {name: TensorSpec(entry["dtype"], entry["shape"]) for name, entry in entries}
            """The file's tensors, in the order of their bytes."""
            are_sizes = all(type(n) is int and n >= 0 for spec in self.specs.values() for n in spec.shape)
            is_whole = are_sizes and 8 + header_length + sum(spec.nbytes for spec in self.specs.values()) == size
        except (ValueError, KeyError, TypeError, AttributeError):
            is_whole = False
        if not is_whole:
            raise DamagedFile

    def read_into(self, targets: Mapping[str, Tensor]) -> None:
        """Overwrites each target, on any device, with the stored tensor of its name and shape."""
        for name, spec in self.specs.items():
            target = targets[name].detach()
            is_same_layout = target.is_contiguous() and target.dtype == _DTYPES[spec.dtype]
            stored = target if is_same_layout and target.is_cpu else spec.empty("cpu")
            if spec.nbytes:
                destination, start = stored.view(-1).view(torch.uint8).numpy().data, 0
                for piece in self._take(spec.nbytes):
                    destination[start : start + len(piece)] = piece
                    start += len(piece)
            if stored is not target:
                target.copy_(stored)

    def sha256(self) -> str:
        """Reads what is left, and returns the hash of the whole file."""
        for chunk in self._chunks:
            self._hasher.update(chunk)
        return self._hasher.hexdigest()

    def _take(self, count: int) -> Iterator[memoryview]:
        """Yields the next `count` bytes, in pieces."""
        while count:
            if not self._unread:
                if not (chunk := next(self._chunks, b"")):
                    raise DamagedFile
                self._hasher.update(chunk)
                self._unread = memoryview(chunk)
            piece, self._unread = self._unread[:count], self._unread[count:]
            count -= len(piece)
            yield piece
