"""Merges an adapter into its base."""

import math
import warnings
from pathlib import Path

import torch
from torch import nn

from train_entry.console import log
from train_entry.models.lora.adapter import Adapter
from train_entry.storage.scratch import give_usual_mode

_MOST_ROUNDED_SHARE = 0.1


def save_merged(adapter: Adapter, folder: Path) -> None:
    """Adds the adapter into its model's weights, and writes the result as a plain model in fp32.

    A small update would be rounded away in bf16. Each sum is made in float64, and so is rounded only once.
    """
    model = adapter.model.float()
    is_tied = getattr(model.config, "tie_word_embeddings", False)
    share = _merge_layers(model)
    if share > _MOST_ROUNDED_SHARE:
        log.warning(
            "The merged model is in fp32. In bf16, as most GPU servers and runs load it, the rounding error would be "
            "%.0f%% of the adapter's update. Keep it in fp32, or use the adapter with its base.",
            100 * share,
        )
    for module in model.modules():  # transformers loads each part of a model in the type that its own config states
        if hasattr(getattr(module, "config", None), "dtype"):
            module.config.dtype = torch.float32
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that those layers are merged already
        plain = adapter.wrapper.merge_and_unload()
    # peft clears the key for a head that has its own weights, but BART's also ties its encoder and its decoder.
    if is_tied and model.config.is_encoder_decoder:
        model.config.tie_word_embeddings = True
    if plain.can_generate():  # `save_pretrained` refuses many models' settings, so the caller copies the adapter's
        plain.generation_config = type(plain.generation_config)()
    plain.save_pretrained(folder, max_shard_size="1000GB")
    give_usual_mode(folder, like=folder / "config.json")


@torch.no_grad()
def _merge_layers(model: nn.Module) -> float:
    """Adds each layer's update to its weight. Returns the norm of the error that bf16 would make, over the updates'."""
    from peft.tuners.lora import LoraLayer

    errors = updates = 0.0
    for layer in model.modules():
        if isinstance(layer, LoraLayer):
            before = layer.weight.detach().clone()
            layer.double().merge()
            after = layer.float().weight
            update = after - before
            errors += float((after.bfloat16().float() - before.bfloat16().float() - update).square().sum())
            updates += float(update.square().sum())
    return math.sqrt(errors / updates) if updates else 0.0
