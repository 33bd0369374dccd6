"""Builds a torch optimizer from the `optimizer` section."""

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import nn

from train_entry.config.optimization import FUSED_OPTIMIZERS, OPTIMIZERS, Muon, Optimizer
from train_entry.config.plugins import section_arguments
from train_entry.console import log
from train_entry.distributed.sharding.weights import local_piece
from train_entry.errors import InputError
from train_entry.importing import import_object
from train_entry.optim.hidden_matrices import hidden_matrices
from train_entry.optim.muon import MuonWithAdamW
from train_entry.optim.optimizer_state import store_by_name
from train_entry.optim.trainable_rows import TrainableRows
from train_entry.optim.unused_weights import warn_of_unused_weights

_LR_RATIO = "podtrain_lr_ratio"
"""The key of a parameter group that holds its own learning rate over `optimizer.lr`, where the two differ."""
_CLASSES: dict[str, type[torch.optim.Optimizer]] = {
    "sgd": torch.optim.SGD,
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "radam": torch.optim.RAdam,
    "adagrad": torch.optim.Adagrad,
    "adadelta": torch.optim.Adadelta,
    "rmsprop": torch.optim.RMSprop,
}


def build_optimizer(config: Optimizer, model: nn.Module, tables: Sequence[TrainableRows] = ()) -> torch.optim.Optimizer:
    """Returns the optimizer, with no weight decay on biases and norm weights.

    The trainable rows of each of `tables` are optimized in place of their whole embedding table.
    """
    no_decay, trainable = _biases_and_norm_weights(model), trained_weights(model, tables)
    groups = [
        {"params": [p for p in trainable if id(p) not in no_decay], "weight_decay": config.weight_decay},
        {"params": [p for p in trainable if id(p) in no_decay], "weight_decay": 0.0},
    ]
    groups = [group for group in groups if group["params"]]
    optimizer: torch.optim.Optimizer
    if isinstance(config, Muon):
        has_lora = any(".lora_A." in name for name, _ in model.named_parameters())
        optimizer = MuonWithAdamW(_split_for_muon(groups, model), config, has_lora)
    elif config.type in _CLASSES:
        optimizer = _CLASSES[config.type](groups, **_torch_arguments(config))
    else:
        optimizer = import_object(config.type)(groups, lr=config.lr, **section_arguments(config))
    if not isinstance(optimizer, torch.optim.Optimizer):
        raise InputError(f"optimizer.type: {config.type} is not a subclass of torch.optim.Optimizer.")
    # A group's ratio is written into the group, so that checkpoints store it.
    for group in optimizer.param_groups:
        if (own := group.get("lr")) is not None and float(own) != config.lr:
            group[_LR_RATIO] = float(own) / config.lr
    warn_of_unused_weights(optimizer, model)
    store_by_name(optimizer, model, tables, keeps_settings=config.type in OPTIMIZERS)
    return optimizer


def set_learning_rate(optimizer: torch.optim.Optimizer, lr: float) -> None:
    """Gives the optimizer the schedule's rate. A group with a rate of its own keeps its ratio to `optimizer.lr`."""
    for group in optimizer.param_groups:
        group["lr"] = lr * group.get(_LR_RATIO, 1.0)


def trained_weights(model: nn.Module, tables: Sequence[TrainableRows]) -> list[nn.Parameter]:
    """Returns the parameters that the optimizer updates, with trainable rows in place of their whole tables.

    Of a sharded weight, that is this rank's piece.
    """
    replacements = {id(table.embedding.weight): table.weight for table in tables}
    return [replacements.get(id(weight), local_piece(weight)) for weight in model.parameters() if weight.requires_grad]


def only_decays_unused_rows(config: Optimizer) -> bool:
    """Tells whether a weight that never has a gradient is just multiplied by 1 - lr * weight_decay at each step."""
    return config.type in ("adamw", "muon") or (config.type in _CLASSES and not config.weight_decay)


def _torch_arguments(config: Optimizer) -> dict[str, Any]:
    arguments: dict[str, Any] = config.model_dump(exclude={"type", "weight_decay"})
    if "betas" in arguments:
        arguments["betas"] = tuple(arguments["betas"])
    if config.type in FUSED_OPTIMIZERS:
        arguments["fused"] = True
    return arguments


def _split_for_muon(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Splits each group into its hidden matrices and its other weights, and logs their sizes."""
    hidden, parts, sizes = hidden_matrices(model), [], {True: 0, False: 0}
    for group, use_muon in itertools.product(groups, sizes):
        if weights := [weight for weight in group["params"] if (id(weight) in hidden) == use_muon]:
            parts.append(group | {"params": weights, "use_muon": use_muon})
            sizes[use_muon] += sum(weight.numel() for weight in weights)
    if sizes[True]:
        log.info("Optimizer: Muon for %s weights, and AdamW for %s.", f"{sizes[True]:,}", f"{sizes[False]:,}")
    else:
        log.warning("optimizer.type: no hidden matrix trains, so AdamW gets all the weights, and Muon none.")
    return parts


def _biases_and_norm_weights(model: nn.Module) -> set[int]:
    return {
        id(local_piece(parameter))
        for module in model.modules()
        for name, parameter in module.named_parameters(recurse=False)
        if "bias" in name or "norm" in type(module).__name__.lower()
    }
