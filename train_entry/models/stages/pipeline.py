"""The stages by which a task's model becomes the one that trains: adapt, freeze, recompute, place and compile.

Every stage is the same in any world. Sharding, which is not, comes in `prepare`.
"""

import os
import shutil
from collections.abc import Callable
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.errors import InputError
from train_entry.models.adaptations import Adaptations
from train_entry.models.config import TransformerModel
from train_entry.models.lora.adapter import Adapter
from train_entry.models.stages.device_map import apply_device_map
from train_entry.models.stages.freezing import freeze


@runtime_checkable
class AdaptsModel(Protocol):
    def adapt_model(self, model: Any) -> Adapter | None:
        """Puts the task's own layers into the model that it has just built. Returns the LoRA adapter, if any."""


def adapt_model(model: nn.Module, task: object, experiment: Experiment, context: Context) -> Adaptations:
    """Applies the stages that the experiment asks for to the model, in place. Returns what they have done."""
    train, device = experiment.train, context.device
    adapter = task.adapt_model(model) if isinstance(task, AdaptsModel) else None
    if isinstance(experiment.model, TransformerModel):
        freeze(model, experiment.model.freeze)
    if train.gradient_checkpointing:
        _enable_gradient_checkpointing(model)
    if not context.is_sharded:  # the strategy moves only this rank's pieces of a sharded model
        model.to(device)
    if isinstance(train.device, dict):
        apply_device_map(model, train.device, device)
    if train.compile:
        compile_blocks(model, device)
    return Adaptations(adapter, has_device_map=isinstance(train.device, dict), is_compiled=train.compile)


def _enable_gradient_checkpointing(model: Any) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"train.gradient_checkpointing: {type(model).__name__} does not support it.")
    from train_entry.models.language.attention import same_attention_when_recomputing  # which imports transformers

    # The re-entrant kind gives no gradients behind frozen embeddings.
    model.activation_checkpointing_enable(
        {"use_reentrant": False, "context_fn": same_attention_when_recomputing(model)}
    )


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
