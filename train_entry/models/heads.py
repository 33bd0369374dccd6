"""Decides whether a pretrained model's classification head is kept for the labels of a new run."""

import re
from typing import Any

import torch
from torch import nn

from train_entry.console import log
from train_entry.errors import listed


def label_names(config: Any) -> list[str]:
    """Returns the labels of a transformers config, in the order of their ids."""
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def is_for_another_task(model: Any, stored_config: Any) -> bool:
    """Tells whether a classifier's weights were loaded into a tagger, or the reverse. Their last layers are alike."""
    return len(_head_kinds([stored_config.architectures, type(model)])) > 1


def fit_head(model: Any, stored_config: Any, unloaded: set[str], origin: str) -> None:
    """Puts a loaded head's rows in the order of the model's labels, or draws them anew if they are for others.

    `stored_config` is the config that the weights came with, and `unloaded` names the weights that were not loaded.
    """
    labels, stored_labels = label_names(model.config), label_names(stored_config)
    name, layer = _output_layer(model)
    if layer is None:
        return
    is_named = not all(label.startswith("LABEL_") for label in stored_labels)
    if f"{name}.weight" in unloaded:
        if is_named or _head_kinds(stored_config.architectures):
            _announce_new_head(origin, stored_labels, labels)
        return
    rows = _stored_rows(labels, stored_labels)
    if is_for_another_task(model, stored_config) or (rows is None and is_named):
        # A head that fits only by its size would start out sure of the wrong labels.
        std = getattr(stored_config, "initializer_range", 0.02)
        for part, parameter in getattr(model, "classifier", layer).named_parameters():
            parameter.detach().normal_(std=0 if part.endswith("bias") else std)
        _announce_new_head(origin, stored_labels, labels)
    elif rows is None:
        log.info(
            "The head of %s has no names for its labels. They are taken to be, in order: %s.", origin, listed(labels)
        )
    else:
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.copy_(parameter[rows])


def new_output_layer(model: Any, or_trained: bool = False) -> nn.Linear | None:
    """Returns the layer that gives the logits, if it is new. A new layer is known by its bias of zero."""
    _, layer = _output_layer(model)
    is_new = layer is not None and layer.bias is not None and not layer.bias.any()
    return layer if is_new or or_trained else None


def _head_kinds(classes: object) -> set[str]:
    return set(re.findall(r"For(Sequence|Token)Classification", str(classes)))


def _output_layer(model: Any) -> tuple[str, nn.Linear | None]:
    """Returns the last linear layer that has one output for each label, with its name."""
    for name, module in reversed(list(model.named_modules())):
        if isinstance(module, nn.Linear) and module.out_features == model.config.num_labels:
            return name, module
    return "", None


def _stored_rows(labels: list[str], stored_labels: list[str]) -> list[int] | None:
    """Returns the stored row of each of our labels, if the two are the same labels in any order and letter case."""
    for normalize in (str, str.casefold):
        rows = {normalize(label): row for row, label in enumerate(stored_labels)}
        if len(rows) == len(labels) and rows.keys() == set(map(normalize, labels)):
            return [rows[normalize(label)] for label in labels]
    return None


def _announce_new_head(origin: str, stored_labels: list[str], labels: list[str]) -> None:
    if len(stored_labels) == 1 and len(labels) > 1:
        log.warning(
            "The head of %s gives one score, as a reranker's or a reward model's does, so this run has a new head for "
            "%s. To keep the head, use task: regression with one column in data.targets.",
            origin,
            listed(labels),
        )
        return
    log.warning(
        "The head of %s is for another task or other labels (%s), so this run has a new head for %s. "
        "To keep a head, give the data its labels.",
        origin,
        listed(stored_labels),
        listed(labels),
    )
