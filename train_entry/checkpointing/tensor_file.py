"""A checkpoint's safetensors file, written and read with no spare copy of its tensors.

The safetensors library would copy every tensor once more to write a file, and can read one only from a local disk or
from memory as a whole.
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

from train_entry.distributed.tensor_header import DTYPE_NAMES, header_for
from train_entry.storage import Location

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()}
_LONGEST_HEADER = 100_000_000


class Snapshot:
    """A copy of the tensors in one buffer, laid out as the file. Training pauses only to fill it, not to upload it."""

    def __init__(self) -> None:
        self._buffer = torch.empty(0, dtype=torch.uint8)
        self._trained_weights: list[Tensor] = []

    def take(self, tensors: Mapping[str, Tensor]) -> memoryview:
        """Copies the tensors, and returns the file's content. That is valid until the next call."""
        header, places = header_for(tensors)
        end = sum(tensor.nbytes for tensor in tensors.values())
        self._trained_weights = []
        if len(self._buffer) != len(header) + end:
            self._buffer = torch.empty(0, dtype=torch.uint8)  # frees the old one first
            # NumPy asks the kernel for huge pages, which makes the first copy several times quicker.
            self._buffer = torch.from_numpy(np.empty(len(header) + end, dtype=np.uint8))
        file = self._buffer.numpy().data
        file[: len(header)] = header
        data = self._buffer[len(header) :]
        for name, place in places.items():
            source = tensors[name].detach()
            copy = data[place].view(source.dtype).view(source.shape).copy_(source)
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
        return cls(DTYPE_NAMES[tensor.dtype], list(tensor.shape))

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * _DTYPES[self.dtype].itemsize

    def empty(self, device: torch.device | str) -> Tensor:
        return torch.empty(self.shape, dtype=_DTYPES[self.dtype], device=device)


class DamagedFile(Exception):
    """The file is no whole safetensors file."""


def read_specs(file: Location, size: int) -> dict[str, TensorSpec]:
    """Returns a file's tensors, of which it reads none. Raises `DamagedFile` unless they make up `size` bytes."""
    if file.size() != size:
        raise DamagedFile
    return _parse_header(file.read(8, 8 + _header_length(file.read(0, 8), size)), size)


def _header_length(first_bytes: bytes, size: int) -> int:
    length = int.from_bytes(first_bytes, "little")
    if length > min(size, _LONGEST_HEADER):
        raise DamagedFile
    return length


def _parse_header(header: bytes, size: int) -> dict[str, TensorSpec]:
    """Returns the tensors in the order of their bytes."""
    try:
        entries = sorted(json.loads(header).items(), key=lambda item: item[1]["data_offsets"])
        specs = {name: TensorSpec(entry["dtype"], entry["shape"]) for name, entry in entries}
        are_sizes = all(type(n) is int and n >= 0 for spec in specs.values() for n in spec.shape)
        is_whole = are_sizes and 8 + len(header) + sum(spec.nbytes for spec in specs.values()) == size
    except (ValueError, KeyError, TypeError, AttributeError):
        is_whole = False
    if not is_whole:
        raise DamagedFile
    return specs


class TensorReader:
    """Reads a file once, from its start to its end, into tensors that exist already, and hashes it on the way."""

    def __init__(self, file: Location, size: int) -> None:
        """Reads the header. Raises `DamagedFile` unless it describes a file of `size` bytes."""
        self._chunks = file.chunks()
        self._unread = memoryview(b"")
        self._hasher = hashlib.sha256()
        header_length = _header_length(b"".join(self._take(8)), size)
        self.specs = _parse_header(b"".join(self._take(header_length)), size)

    def read_ranges(self, targets: Mapping[str, tuple[int, Tensor]]) -> None:
        """Fills each target, on any device, from the stored tensor of its name, after skipping that many values."""
        for name, spec in self.specs.items():
            if name not in targets:
                self._skip(spec.nbytes)
                continue
            (skipped, target), dtype = targets[name], _DTYPES[spec.dtype]
            is_direct = target.is_contiguous() and target.dtype == dtype and target.is_cpu
            stored = target if is_direct else torch.empty(target.shape, dtype=dtype)
            self._skip(skipped * dtype.itemsize)
            if stored.nbytes:
                destination, start = stored.view(-1).view(torch.uint8).numpy().data, 0
                for piece in self._take(stored.nbytes):
                    destination[start : start + len(piece)] = piece
                    start += len(piece)
            self._skip(spec.nbytes - skipped * dtype.itemsize - stored.nbytes)
            if stored is not target:
                target.copy_(stored)

    def sha256(self) -> str:
        """Reads what is left, and returns the hash of the whole file."""
        for chunk in self._chunks:
            self._hasher.update(chunk)
        return self._hasher.hexdigest()

    def _skip(self, count: int) -> None:
        for _ in self._take(count):
            pass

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
