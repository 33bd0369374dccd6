"""`train.compile`."""

import functools
import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from train_entry.errors import InputError


def compile_blocks(model: nn.Module, device: torch.device) -> None:
    """Compiles the repeated blocks, which then share one graph, or else the whole model. Weights keep their names."""
    # Triton builds its launchers with the C compiler.
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise InputError(f"train.compile: it needs the compiler {compiler}. Install that, or remove the key.")
    for block in _blocks(model) or [model]:
        vars(block)["forward"] = functools.partial(torch.compile(_call, dynamic=True), block.forward)
        vars(block)["is_compiled"] = True  # for the packed forward pass, which calls only a block's parts


def _call(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """The compiler starts no graph in torch's own code, such as that of `nn.Sequential`."""
    return forward(*arguments, **keywords)


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if block is not None]
    return [block for child in module.children() for block in _blocks(child)]
