"""The header of a safetensors file: an 8-byte length, and JSON of that length. The tensors' bytes follow it."""

import json
from collections.abc import Mapping

import torch
from torch import Tensor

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
}


def header_for(tensors: Mapping[str, Tensor], **metadata: str) -> tuple[bytes, dict[str, slice]]:
    """Returns the header, and where each tensor lies after it, in the file's order. No values are read."""
    entries: dict[str, object] = {"__metadata__": metadata} if metadata else {}
    places, end = {}, 0
    for name, tensor in sorted(tensors.items(), key=lambda item: -item[1].element_size()):  # keeps all aligned
        offsets = [end, end := end + tensor.nbytes]
        entries[name] = {"dtype": DTYPE_NAMES[tensor.dtype], "shape": list(tensor.shape), "data_offsets": offsets}
        places[name] = slice(*offsets)
    header = json.dumps(entries).encode()
    header += b" " * (-len(header) % 8)
    return len(header).to_bytes(8, "little") + header, places
