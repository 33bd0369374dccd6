"""The stages by which a task's model becomes the one that trains: adapt, freeze, recompute, place and compile.

Every stage is the same in any world. Sharding, which is not, comes in `prepare`.
"""

from typing import Any, Protocol, runtime_checkable

from torch import nn

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.errors import InputError
from train_entry.models.adaptations import Adaptations
from train_entry.models.config import TransformerModel
from train_entry.models.lora.adapter import Adapter
from train_entry.models.stages.compiling import compile_blocks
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
        _recompute_activations(model)
    if not context.is_sharded:  # of which only pieces go to the device
        model.to(device)
    if isinstance(train.device, dict):
        apply_device_map(model, train.device, device)
    if train.compile:
        compile_blocks(model, device)
    return Adaptations(adapter, has_device_map=isinstance(train.device, dict), is_compiled=train.compile)


def _recompute_activations(model: Any) -> None:
    if not getattr(model, "supports_gradient_checkpointing", False):
        raise InputError(f"train.gradient_checkpointing: {type(model).__name__} does not support it.")
    from train_entry.models.language.attention import same_attention_when_recomputing  # which imports transformers

    # The re-entrant kind gives no gradients behind frozen embeddings.
    model.activation_checkpointing_enable(
        {"use_reentrant": False, "context_fn": same_attention_when_recomputing(model)}
    )
