"""The build pipeline, which makes a task's model ready to train: adapt, freeze, recompute, place and compile.

No stage depends on the process group. Sharding does, and so comes later, in `prepare`.
"""

import os
import re
import shutil
from collections.abc import Callable, Mapping
from typing import Any, Protocol, runtime_checkable

import torch
from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.autocasting import prepare_for_autocast
from train_entry.distributed.devices import to_device
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.errors import InputError, listed
from train_entry.models.adaptations import Adaptations, FastPath
from train_entry.models.config import Freeze, TransformerModel
from train_entry.models.lora.adapter import Adapter
from train_entry.models.quantized.qlora import move_model


@runtime_checkable
class AdaptsModel(Protocol):
    def adapt_model(self, model: Any, fast_path: FastPath) -> Adapter | None:
        """Puts the task's own layers into the model that it has just built. Returns the LoRA adapter, if any."""


def adapt_model(model: nn.Module, task: object, experiment: Experiment, context: Context) -> Adaptations:
    """Applies the stages that the experiment asks for to the model, in place. Returns what they have done."""
    train, device, fast_path = experiment.train, context.device, FastPath()
    adapter = task.adapt_model(model, fast_path) if isinstance(task, AdaptsModel) else None
    prepare_for_autocast(model)
    if isinstance(experiment.model, TransformerModel):
        freeze(model, experiment.model.freeze)
    recomputation = None
    if train.gradient_checkpointing:
        from train_entry.models.memory.recomputing import enable_recomputation  # which imports transformers

        recomputation = enable_recomputation(model, train)
    if not context.is_sharded:  # the strategy moves only this rank's pieces of a sharded model
        move_model(model, device)
    if isinstance(train.device, dict):
        apply_device_map(model, train.device, device)
    if train.compile:
        compile_blocks(model, device)
    return Adaptations(
        adapter,
        has_device_map=isinstance(train.device, dict),
        is_compiled=train.compile,
        fast_path=fast_path,
        recomputation=recomputation,
    )


def freeze(model: Any, config: Freeze) -> None:
    """Turns off `requires_grad` for the weights that `model.freeze` names."""
    if config == Freeze():  # a subclass of a built-in task may build a model that has no `base_model`
        return
    is_seq2seq = model.config.is_encoder_decoder and model.can_generate()
    encoder = model.get_encoder() if is_seq2seq else model.base_model
    if config.encoder:
        encoder.requires_grad_(False)
    if config.embeddings:
        (getattr(encoder, "embeddings", None) or model.get_input_embeddings()).requires_grad_(False)
    for index in config.layers:
        layers = _encoder_layers(encoder)
        if index >= len(layers):
            raise InputError(f"model.freeze.layers: the model has {len(layers)} layers, from 0, and no layer {index}.")
        layers[index].requires_grad_(False)
    for name, parameter in encoder.named_parameters():
        if config.bitfit and not name.endswith("bias"):
            parameter.requires_grad_(False)


def _encoder_layers(encoder: Any) -> nn.ModuleList:
    """Returns the encoder's list of layers, which is found by its length."""
    text_model = getattr(encoder, "language_model", encoder)  # a model that also takes images has two such lists
    for module in text_model.modules():
        if isinstance(module, nn.ModuleList) and len(module) == getattr(text_model.config, "num_hidden_layers", None):
            return module
    raise InputError(f"model.freeze.layers: a {encoder.config.model_type} model has no list of separate layers.")


def apply_device_map(model: nn.Module, devices: Mapping[str, str], main_device: torch.device) -> None:
    """Moves each outermost module whose name matches a regex of `train.device` to its device. The first match wins.

    Hooks move the module's inputs to its device, and its outputs to `main_device`.
    """
    placed_prefixes: list[str] = []
    used_patterns = set()
    for name, module in list(model.named_modules())[1:]:
        pattern = next((pattern for pattern in devices if re.fullmatch(pattern, name)), None)
        if pattern is None or isinstance(module, nn.ModuleList) or name.startswith(tuple(placed_prefixes)):
            continue
        # A catch-all must not swallow a block, such as `encoder`, that holds what an earlier regex names.
        patterns = list(devices)
        if _has_matching_descendant(name, module, patterns[: patterns.index(pattern)]):
            continue
        placed_prefixes.append(f"{name}.")
        used_patterns.add(pattern)
        _place(module, torch.device(devices[pattern]), main_device)
    if unused := [pattern for pattern in devices if pattern not in used_patterns]:
        names = listed(name for name, _ in model.named_modules() if name.count(".") in (1, 2))
        raise InputError(f"train.device: {unused[0]!r} places no module. It must match a whole name, such as {names}.")


def _has_matching_descendant(name: str, module: nn.Module, patterns: list[str]) -> bool:
    descendants = (f"{name}.{child}" for child, _ in module.named_modules() if child)
    return any(re.fullmatch(pattern, descendant) for descendant in descendants for pattern in patterns)


def _place(module: nn.Module, device: torch.device, main_device: torch.device) -> None:
    move_model(module, device)
    module.register_forward_pre_hook(lambda _, *inputs: to_device(inputs, device), with_kwargs=True)
    module.register_forward_hook(lambda _, inputs, output: to_device(output, main_device))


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
