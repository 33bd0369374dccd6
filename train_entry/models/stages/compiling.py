"""Applies `train.compile` to a model."""

import os
import shutil
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.errors import InputError


def compile_blocks(model: nn.Module, device: torch.device) -> None:
    """Compiles the repeated blocks, which then share one graph, or else the whole model. Weights keep their names."""
    # Triton builds its launchers with the C compiler.
    compiler = os.environ.get("CC", "gcc") if device.type == "cuda" else os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        raise InputError(f"train.compile: it needs the compiler {compiler}. Install that, or remove the key.")
    for block in _blocks(model) or [model]:
        wrap_forward(block, torch.compile(_call, dynamic=True))


def _call(forward: Callable[..., Any], *arguments: Any, **keywords: Any) -> Any:
    """Calls `forward` from a frame of ours, since the compiler starts no graph in torch's, such as `nn.Sequential`."""
    return forward(*arguments, **keywords)


def _blocks(module: nn.Module) -> list[nn.Module]:
    """Returns the members of the outermost module lists."""
    if isinstance(module, nn.ModuleList):
        return [block for block in module if block is not None]
    return [block for child in module.children() for block in _blocks(child)]
