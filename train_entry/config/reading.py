"""Reads an experiment's file or dict into a `Document`, and combines it with overrides and defaults."""

import os
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from train_entry.config.document import MAX_BYTES, Document, Key, merged, parse_document, value_at
from train_entry.config.mixture import VALIDATION_KEYS
from train_entry.config.section import DataPath
from train_entry.errors import InputError
from train_entry.storage import Location

ExperimentSource = str | os.PathLike[str] | Location | Mapping[str, Any]
"""The path or URL of an experiment file, or its content as a dict."""

# A section takes only one key of each group. So an override displaces the file's choice, and the file a default's.
_EXCLUSIVE_KEYS = [
    ("train", ("epochs", "max_steps")),
    ("train", ("batch_size", "max_tokens")),
    ("train", ("clip_norm", "clip_value")),
    ("schedule", ("warmup_steps", "warmup_fraction")),
    ("data", ("train", "sources")),
    ("data", VALIDATION_KEYS),
]


def read_document(
    source: ExperimentSource, overrides: Mapping[str, Any] | None = None
) -> tuple[Document, Location | None]:
    """Returns the document with its overrides, and the folder that its paths are relative to (None for a dict)."""
    if isinstance(source, Mapping):
        document, base = Document("experiment", dict(source)), None
    else:
        file = source if isinstance(source, Location) else Location.parse(source)
        document, base = parse_document(_read_file(file, str(source)), str(source)), file.parent
    return with_overrides(document, overrides or {}), base


def with_overrides(document: Document, overrides: Mapping[str, Any]) -> Document:
    """Returns a copy of `document` in which each dotted key of `overrides` is set, or removed if its value is None."""
    document = replace(document, values=_plain(document.values), overridden=set(document.overridden))
    for name, value in overrides.items():
        document.override(name, _plain(value))
    for section, group in _exclusive_keys(document.values):
        values = value_at(document.values, *section)
        if not isinstance(values, dict):
            continue
        overridden = [key for key in group if (*section, key) in document.overridden]
        if any(key in values for key in overridden):
            for key in group:
                if key not in overridden:
                    values.pop(key, None)
    document.values = {key: value for key, value in document.values.items() if value is not None}
    return document


def _exclusive_keys(values: dict[str, Any]) -> list[tuple[Key, tuple[str, ...]]]:
    """Returns each group of keys that exclude each other, with the section or the source that has them."""
    sources = value_at(values, "data", "sources")
    groups: list[tuple[Key, tuple[str, ...]]] = [((section,), group) for section, group in _EXCLUSIVE_KEYS]
    if isinstance(sources, dict):
        groups += [(("data", "sources", name), VALIDATION_KEYS) for name in sources]
    return groups


def with_defaults(values: dict[str, Any], defaults: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `values`, filled in with those of the `defaults` that none of its own keys excludes."""
    usable = _plain(defaults)
    for section, group in _EXCLUSIVE_KEYS:
        given = values.get(section)
        if section in usable and isinstance(given, dict) and any(given.get(key) is not None for key in group):
            usable[section] = {key: value for key, value in usable[section].items() if key not in group}
    return merged(usable, values)


def _read_file(file: Location, as_written: str) -> bytes:
    """Reads at most one byte past the size limit, which is enough to tell that the file is too large."""
    try:
        if file.is_local:  # without fsspec, which takes longer to import than `render` takes to run
            with file.path.open("rb") as stream:
                return stream.read(MAX_BYTES + 1)
        return file.read(0, min(file.size(), MAX_BYTES + 1))
    except FileNotFoundError:
        raise InputError(f"{as_written}: no such experiment file.") from None
    except OSError as error:
        raise InputError(f"{as_written}: cannot read the experiment file: {error.strerror}.") from None


def _plain(value: Any) -> Any:
    """Returns a copy of a caller's value, in the types that YAML has. A table in memory is not copied."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, DataPath):
        return value.escaped()
    if isinstance(value, os.PathLike | Location):
        return str(value)
    is_numpy_scalar = type(value).__module__ == "numpy" and not value.shape
    return value.item() if is_numpy_scalar else value
