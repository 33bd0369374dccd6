"""Classes that an experiment names by their import path."""

import importlib
from typing import Any

from train_entry.errors import InputError, first_line, quoted


def import_object(path: str) -> Any:
    """`package.module:Class`, or the same with a dot for the colon."""
    module, _, name = path.rpartition(":" if ":" in path else ".")
    try:
        found = importlib.import_module(module)
        for part in name.split("."):
            found = getattr(found, part)
    except (ImportError, AttributeError, ValueError, SyntaxError) as error:
        raise InputError(f"cannot import {quoted(path)}: {first_line(error)}.") from None
    return found
