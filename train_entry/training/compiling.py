"""`train.compile`."""

import os
import shutil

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
        block.compile(dynamic=True)
        vars(block)["is_compiled"] = True  # for the packed forward pass, which calls only a block's parts


def _blocks(module: nn.Module) -> list[nn.Module]:
    if isinstance(module, nn.ModuleList):
        return [block for block in module if block is not None]
    return [block for child in module.children() for block in _blocks(child)]
