"""Reads the tensors of a model's safetensors files a few rows at a time.

safetensors maps a file into memory, where every page that was read would stay until the file is closed.
"""

import json
import math
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME

from train_entry.distributed.tensor_header import DTYPE_NAMES
from train_entry.errors import InputError
from train_entry.models.export.row_blocks import by_rows

_DTYPES = {name: dtype for dtype, name in DTYPE_NAMES.items()} | {"F8_E8M0": torch.float8_e8m0fnu}


@dataclass(frozen=True)
class StoredTensor:
    """A tensor in a file. transformers takes it for safetensors' own handle, and gets a matrix as a deferred tensor."""

    file: Path
    offset: int
    shape: list[int]
    dtype_name: str

    def get_shape(self) -> list[int]:
        return self.shape

    def get_dtype(self) -> str:
        return self.dtype_name

    def __getitem__(self, index: Any) -> Tensor:
        if len(self.shape) > 1:
            return by_rows(self.shape, _DTYPES[self.dtype_name], self._rows)[index]
        return self._read(0, math.prod(self.shape)).view(self.shape)[index]

    def _rows(self, rows: slice) -> Tensor:
        row_size, count = math.prod(self.shape[1:]), rows.stop - rows.start
        return self._read(rows.start * row_size, count * row_size).view(count, *self.shape[1:])

    def _read(self, start: int, count: int) -> Tensor:
        values = torch.empty(count, dtype=_DTYPES[self.dtype_name], device="cpu")
        with self.file.open("rb") as file:
            file.seek(self.offset + start * values.element_size())
            if file.readinto(values.view(torch.uint8).numpy().data) != values.nbytes:
                raise InputError(f"{self.file} was cut short while it was being read.")
        return values


def weight_files(folder: Path) -> list[Path]:
    """Returns the safetensors files that transformers would load. A model in another format has none."""
    if (folder / SAFE_WEIGHTS_NAME).exists():
        return [folder / SAFE_WEIGHTS_NAME]
    if not (index := folder / SAFE_WEIGHTS_INDEX_NAME).exists():
        return []
    return [folder / name for name in sorted(set(json.loads(index.read_bytes())["weight_map"].values()))]


def stored_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of a model's folder by their names. It reads only the files' headers."""
    return {name: tensor for path in weight_files(folder) for name, tensor in tensors_in_file(path).items()}


def tensors_in_file(path: Path) -> dict[str, StoredTensor]:
    """Returns the tensors of one safetensors file by their names."""
    with safe_open(path, "pt"), path.open("rb") as file:  # safetensors refuses a damaged header
        header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
        start = file.tell()
    header.pop("__metadata__", None)
    return {
        name: StoredTensor(path, start + entry["data_offsets"][0], entry["shape"], entry["dtype"])
        for name, entry in header.items()
    }


def mapped_tensors(folder: Path) -> dict[str, Any]:
    """Returns safetensors' own handle of each tensor, whose values are mapped from its file."""
    files = [safe_open(path, "pt") for path in weight_files(folder)]
    return {name: file.get_slice(name) for file in files for name in list(file.keys())}


def commonest_dtype(folder: Path) -> torch.dtype | None:
    """Returns the type of most of a model's stored weights. Quantised ones and their scales do not count."""
    counts: Counter[torch.dtype] = Counter()
    for name, tensor in stored_tensors(folder).items():
        is_scale = "scale" in name or "absmax" in name
        if tensor.dtype_name in ("F32", "BF16", "F16") and not is_scale:
            counts[_DTYPES[tensor.dtype_name]] += math.prod(tensor.shape)
    return counts.most_common(1)[0][0] if counts else None
