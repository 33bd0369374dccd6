"""Imports the classes and functions that an experiment names by their import path."""

import hashlib
import importlib
import inspect
import secrets
import sys
import traceback
from pathlib import Path
from types import ModuleType
from typing import Any

from train_entry.errors import InputError, first_line, quoted

_NOT_HASHED = {*sys.stdlib_module_names, "transformers", "podtrain", "train_entry"}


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
    """Returns a digest of the files that define a class and its bases, and of the user's modules that those import.

    For a class that has no file, as in a notebook, each call gives another, so that nothing stale is used.
    """
    return _modules_digest({each.__module__ for each in cls.__mro__}) or secrets.token_hex(32)


def function_digest(path: str, function: object) -> str:
    """Returns a function's import path, with the same digest of its files if it has any."""
    modules = {path.partition(":")[0], getattr(function, "__module__", None) or "builtins"}
    return f"{path} {_modules_digest(modules)}"


def _modules_digest(names: set[str]) -> str | None:
    modules = [sys.modules.get(name) for name in sorted(names) if name.partition(".")[0] not in _NOT_HASHED]
    try:
        files = [Path(inspect.getfile(module)) for module in modules]  # type: ignore[arg-type]
        for module in modules:  # which grows meanwhile
            for used in map(inspect.getmodule, list(vars(module).values())):
                if (file := _own_file(used)) and file not in files:
                    files.append(file)
                    modules.append(used)
        return hashlib.sha256(
            b"".join(sorted(hashlib.sha256(file.read_bytes()).digest() for file in files))
        ).hexdigest()
    except (OSError, TypeError):
        return None


def _own_file(module: ModuleType | None) -> Path | None:
    """Returns the file of a module that is not an installed one."""
    file = vars(module).get("__file__") if module else None
    if module is None or file is None or module.__name__.partition(".")[0] in _NOT_HASHED:
        return None
    return None if {"site-packages", "dist-packages"} & set(Path(file).parts) else Path(file)
