"""The stages by which a task's model becomes the one that trains: load, adapt, freeze, recompute, place and compile.

Every stage is the same in any world. The last step, `ParallelStrategy.wrap`, comes in `prepare`.
"""

from collections.abc import Callable
from typing import Any

from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.devices import seed_generators
from train_entry.errors import InputError
from train_entry.models.config import TransformerModel
from train_entry.models.lora.adapter import adapt
from train_entry.models.stages.compiling import compile_blocks
from train_entry.models.stages.device_map import apply_device_map
from train_entry.models.stages.freezing import freeze


def build_model(load: Callable[[], nn.Module], experiment: Experiment, context: Context) -> nn.Module:
    """Returns the model that `load` gives, after the stages that the experiment asks for."""
    train, device = experiment.train, context.device
    seed_generators(device, experiment.seed, "weights", exact=train.exact)
    model = load()
    if isinstance(experiment.model, TransformerModel):
        if experiment.model.lora:
            adapt(model, experiment.model.lora)
        freeze(model, experiment.model.freeze)
    if train.gradient_checkpointing:
        _recompute_activations(model)
    if not context.is_sharded:  # of which only pieces go to the device
        model.to(device)
    if isinstance(train.device, dict):
        apply_device_map(model, train.device, device)
    if train.compile:
        compile_blocks(model, device)
    return model


def _recompute_activations(model: Any) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"train.gradient_checkpointing: {type(model).__name__} does not support it.")
    from train_entry.models.language.attention import same_attention_when_recomputing  # which imports transformers

    # The re-entrant kind gives no gradients behind frozen embeddings.
    model.activation_checkpointing_enable(
        {"use_reentrant": False, "context_fn": same_attention_when_recomputing(model)}
    )
