"""Imports bitsandbytes without the code that it would fetch."""

import importlib.util
import logging
import sys
from typing import Any

from train_entry.errors import missing_extra

_NAME = "bitsandbytes"


def import_before_peft() -> None:
    """Imports bitsandbytes if it is installed, since peft otherwise would, for any adapter."""
    if importlib.util.find_spec(_NAME):
        import_bitsandbytes()


def import_bitsandbytes() -> Any:
    """Returns the module, or says which extra has it.

    On a CPU with AVX-512 bf16, its import asks the hub for an unpinned kernel through the package `kernels`, and runs
    that. podtrain does not use the kernel, so it hides that package meanwhile.
    """
    if module := sys.modules.get(_NAME):
        return module
    if not importlib.util.find_spec(_NAME):
        raise missing_extra("A model in 4 bits", "qlora")
    logger, kernels = logging.getLogger(f"{_NAME}.backends.cpu.ops"), sys.modules.get("kernels")
    sys.modules["kernels"], logger.disabled = None, True  # type: ignore[assignment]
    try:
        return importlib.import_module(_NAME)
    finally:
        logger.disabled = False
        del sys.modules["kernels"]
        if kernels:
            sys.modules["kernels"] = kernels
