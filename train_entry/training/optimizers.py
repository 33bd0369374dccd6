"""From the `optimizer` section to a torch optimizer."""

from typing import Any

import torch
from torch import nn

from train_entry.config.optimization import Optimizer
from train_entry.config.own_classes import section_arguments
from train_entry.importing import import_object

_CLASSES: dict[str, type[torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "radam": torch.optim.RAdam,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
}
_FUSED = ("sgd", "adam", "adamw")


def build_optimizer(keys: Optimizer, model: nn.Module) -> torch.optim.Optimizer:
    arguments: dict[str, Any] = keys.model_dump(exclude={"type", "weight_decay"})
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    if keys.type in _FUSED:
        arguments["fused"] = True
    exempt = _biases_and_norm_weights(model)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [p for p in trainable if id(p) not in exempt], "weight_decay": keys.weight_decay},
        {"params": [p for p in trainable if id(p) in exempt], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    if keys.type in _CLASSES:
        return _CLASSES[keys.type](groups, **arguments)
    own: torch.optim.Optimizer = import_object(keys.type)(groups, lr=keys.lr, **section_arguments(keys))
    return own


def _biases_and_norm_weights(model: nn.Module) -> set[int]:
    return {
        id(parameter)
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name or "norm" in type(module).__name__.lower()
    }
