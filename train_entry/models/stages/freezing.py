"""Applies `model.freeze` to any encoder that has an embedding block and a list of layers."""

from typing import Any

from torch import nn

from train_entry.errors import InputError
from train_entry.models.config import Freeze


def freeze(model: Any, config: Freeze) -> None:
    """Turns off `requires_grad` for every weight that any of the config's keys names."""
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
