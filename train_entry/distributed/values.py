"""Encodes the values that ranks send each other, as JSON. Decoding calls nothing that a sender names.

Text, numbers, booleans, None and lists are written as they are. Any other value is an object with one key, its kind.
"""

import base64
import dataclasses
import json
import sys
from collections import Counter, OrderedDict, defaultdict
from collections.abc import Callable
from decimal import Decimal
from fractions import Fraction
from typing import Any

import numpy as np
import safetensors.torch
import torch

from train_entry.errors import InputError

_PLAIN = (type(None), bool, int, float, str)
_COLLECTIONS = (tuple, set, frozenset)
_MAPPINGS = (dict, Counter, OrderedDict)
_WRITTEN_AS_TEXT = (complex, Decimal, Fraction)


def encode(value: Any) -> bytes:
    """Returns the value as bytes. Raises `InputError` if it holds anything other than data."""
    return json.dumps(_to_json(value), separators=(",", ":")).encode()


def decode(content: bytes) -> Any:
    """Returns the value that `encode` was given. Tensors come back on the CPU."""
    return json.loads(content, object_hook=_from_json)


def _to_json(value: Any) -> Any:
    kind = type(value)
    if kind in _PLAIN:
        return value
    if kind is list:
        return [item if type(item) in _PLAIN else _to_json(item) for item in value]
    if kind in _COLLECTIONS:
        return {kind.__name__: _to_json(list(value))}
    if kind in _MAPPINGS or kind is defaultdict:
        return {"dict" if kind is defaultdict else kind.__name__: _to_json([list(value), list(value.values())])}
    if kind in _WRITTEN_AS_TEXT:
        return {kind.__name__: str(value)}
    if kind is bytes:
        return {"bytes": base64.b64encode(value).decode()}
    if isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OV":
        name, array = "array" if isinstance(value, np.ndarray) else "scalar", np.asarray(value)
        return {name: _to_json([array.dtype.str, list(array.shape), array.tobytes()])}
    if isinstance(value, torch.Tensor):
        return {"tensor": _to_json(safetensors.torch.save({"": value.detach().cpu().contiguous()}))}
    if (fields := _fields_of(kind)) is not None and _loaded_class(kind.__module__, kind.__qualname__) is kind:
        return {"record": _to_json([kind.__module__, kind.__qualname__, [getattr(value, name) for name in fields]])}
    raise InputError(
        f"The processes cannot send each other a value of the class {kind.__qualname__}. A task's statistics, "
        "predictions and gathered values may hold numbers, "
        "text, arrays, tensors, Python's collections, and a module's dataclasses."
    )


def _from_json(tagged: dict[str, Any]) -> Any:
    ((kind, content),) = tagged.items()
    return _DECODERS[kind](content)


def _fields_of(kind: Any) -> list[str] | None:
    """Returns the field names of a dataclass or a named tuple, and None for anything else."""
    if not isinstance(kind, type):
        return None
    if dataclasses.is_dataclass(kind):
        return [field.name for field in dataclasses.fields(kind)]
    return getattr(kind, "_fields", None) if issubclass(kind, tuple) else None


def _loaded_class(module: str, qualified_name: str) -> Any:
    """Finds a class that is already imported. With `getattr`, a lazy module would import what the sender names."""
    found: Any = sys.modules.get(module)
    for name in qualified_name.split("."):
        found = getattr(found, "__dict__", {}).get(name)
    return found


def _record(module: str, qualified_name: str, values: list[Any]) -> Any:
    """Fills a dataclass or a named tuple without running its constructor."""
    kind = _loaded_class(module, qualified_name)
    if (fields := _fields_of(kind)) is None or hasattr(kind, "__del__"):
        raise ValueError(f"Another process sent a {qualified_name!r}, which is no plain dataclass here.")
    if issubclass(kind, tuple):
        return tuple.__new__(kind, values)
    record = object.__new__(kind)
    for name, value in zip(fields, values, strict=True):
        object.__setattr__(record, name, value)
    return record


def _array(dtype: str, shape: list[int], content: bytes) -> np.ndarray:
    return np.frombuffer(content, dtype).reshape(shape).copy()


def _mapping_decoder(kind: type) -> Callable[[list[list[Any]]], Any]:
    return lambda keys_and_values: kind(dict(zip(*keys_and_values, strict=True)))


_DECODERS: dict[str, Callable[[Any], Any]] = {
    **{kind.__name__: kind for kind in (*_COLLECTIONS, *_WRITTEN_AS_TEXT)},
    **{kind.__name__: _mapping_decoder(kind) for kind in _MAPPINGS},
    "bytes": base64.b64decode,
    "array": lambda parts: _array(*parts),
    "scalar": lambda parts: _array(*parts)[()],
    "tensor": lambda content: safetensors.torch.load(content)[""],
    "record": lambda parts: _record(*parts),
}
