"""Imports the classes that an experiment names by their import path."""

import hashlib
import importlib
import inspect
import secrets
import traceback
from pathlib import Path
from typing import Any

from train_entry.errors import InputError, first_line, quoted


def import_object(path: str) -> Any:
    """Imports `package.module:Class`, or the same with a dot for the colon. Any failure raises `InputError`."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    try:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except Exception as error:  # importing runs the module, which may raise anything
        frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
        place = f" ({frames[-1].filename}:{frames[-1].lineno})" if frames else ""
        was_not_found = isinstance(error, ImportError) and not frames
        hint = " Put it beside the experiment file, or in cluster.code." if was_not_found else ""
        raise InputError(f"cannot import {quoted(path)}: {first_line(error)}{place}.{hint}") from None
    return found


def source_digest(cls: type) -> str:
    """Returns a digest of the files that define a class and its bases.

    For a class that has no file, as in a notebook, each call gives another, so that nothing stale is used.
    """
    hasher = hashlib.sha256()
    for each in cls.__mro__:
        if each.__module__.partition(".")[0] not in ("builtins", "abc", "typing", "transformers", "train_entry"):
            try:
                hasher.update(Path(inspect.getfile(each)).read_bytes())
            except (OSError, TypeError):
                return secrets.token_hex(32)
    return hasher.hexdigest()
