"""Measures a model for `validate`, without loading its weights."""

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from train_entry.config.experiment import Experiment
from train_entry.context import Context
from train_entry.distributed.sharding.layout import assign_fsdp_units, collect_weights
from train_entry.models.config import Lora
from train_entry.models.language.sizes import ModelSizes
from train_entry.models.lora.targets import adapted_layers
from train_entry.models.sources import hub_commits
from train_entry.tasks.registry import task_of
from train_entry.tasks.transformer.task import TransformerTask

# With dropout, a layer also keeps its masks, and its values both before and after them.
_DROPOUT_FACTOR = 1.4


def measure(experiment: Experiment) -> ModelSizes:
    """Returns the sizes of the experiment's model."""
    task = task_of(experiment)
    assert isinstance(task, TransformerTask)
    task.context = Context(revisions=hub_commits(experiment))
    model, lora = task.model_without_weights(), task.model_keys.lora or Lora()
    config, head = model.config.get_text_config(decoder=True), model.get_output_embeddings()
    vocabulary, hidden_size = model.get_input_embeddings().weight.shape

    # A linear layer's input is kept for its gradient, and its output by the operation that follows.
    layers = [each for each in model.modules() if isinstance(each, nn.Linear | Conv1D) and each is not head]
    activations = sum(sum(layer.weight.shape) for layer in layers)
    of_experts = sum(sum(weight.shape[1:]) for weight in model.parameters() if weight.ndim == 3)
    activations += of_experts * (getattr(config, "num_experts_per_tok", None) or 0)
    if any(isinstance(module, nn.Dropout) and module.p for module in model.modules()) or lora.dropout:
        activations *= _DROPOUT_FACTOR
    adapted = [model.get_submodule(name) for name in adapted_layers(model, lora.targets, [])]
    blocks, rest = assign_fsdp_units(model, list(collect_weights(model, torch.device("meta")).values()))
    return ModelSizes(
        weights=model.num_parameters(),
        adapter_weights=lora.rank * sum(sum(layer.weight.shape) for layer in adapted),
        block_weights=max((sum(each.shape.numel() for each in block) for block in blocks.values()), default=0),
        weights_outside_blocks=sum(each.shape.numel() for each in rest),
        vocabulary=vocabulary,
        hidden_size=hidden_size,
        layers=getattr(config, "num_hidden_layers", None) or 1,
        # A token passes through the encoder or the decoder, and not both.
        activations=int(activations / 2 if model.config.is_encoder_decoder else activations),
        longest_example=task.max_length + getattr(task, "max_target_length", 0),
        is_encoder_decoder=model.config.is_encoder_decoder,
    )
