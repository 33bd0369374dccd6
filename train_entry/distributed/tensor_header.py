"""The header of a safetensors file: an 8-byte length, and JSON of that length. The tensors' bytes follow it."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

from train_entry.errors import InputError

DTYPE_NAMES = {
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
    torch.uint64: "U64",
    torch.uint32: "U32",
    torch.uint16: "U16",
    torch.complex64: "C64",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e4m3fnuz: "F8_E4M3FNUZ",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e5m2fnuz: "F8_E5M2FNUZ",
}


def check_can_be_stored(name: str, value: object) -> None:
    """Raises `InputError` unless a safetensors file can hold the value."""
    if not isinstance(value, Tensor):
        problem = f"a {type(value).__name__}, and no tensor"
    elif value.layout != torch.strided:
        problem = "a sparse tensor"
    elif value.dtype not in DTYPE_NAMES:
        problem = f"of type {value.dtype}"
    else:
        return
    raise InputError(
        f"{name} is {problem}, which a checkpoint cannot hold. Keep it in a dense tensor of another type or, if it "
        "never changes, in a buffer with persistent=False."
    )


def header_for(tensors: Mapping[str, Tensor], **metadata: str) -> tuple[bytes, dict[str, slice]]:
    """Returns the header, and where each tensor lies after it, in the file's order. No values are read."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    places, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps all aligned
        check_can_be_stored(name, tensor)
        offsets = [end, end + tensor.nbytes]
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        places[name] = slice(*offsets)
        end += tensor.nbytes
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, places
