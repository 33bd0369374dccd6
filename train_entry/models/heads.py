"""Decides whether a pretrained model's classification head is kept for the labels of a new run."""

import re
from typing import Any

import torch
from torch import nn

from train_entry.console import log
from train_entry.errors import listed


def label_names(config: Any) -> list[str]:
    return [str(config.id2label[index]) for index in range(config.num_labels)]


def is_for_another_task(model: Any, stored: Any) -> bool:
    """Tells a stored classifier from a tagger, since the last layer of one also fits the other."""
    return len(set(re.findall(r"For(Sequence|Token)Classification", f"{stored.architectures} {type(model)}"))) > 1


def fit_head(model: Any, stored: Any, fresh: set[str], origin: str) -> None:
    """Puts a loaded head's rows in the order of the model's labels, or draws them anew if they are for others.

    `stored` is the config that the weights came with, and `fresh` names the weights that were not loaded.
    """
    ours, theirs = label_names(model.config), label_names(stored)
    layers = [(name, module) for name, module in model.named_modules() if _gives_logits(module, len(ours))]
    if not layers:
        return
    name, layer = layers[-1]
    is_named = not all(label.startswith("LABEL_") for label in theirs)
    if f"{name}.weight" in fresh:
        if is_named:
            _announce_new_head(origin, theirs, ours)
        return
    rows = _rows_of(ours, theirs)
    if is_for_another_task(model, stored) or (rows is None and is_named):
        # A head that fits only by its size would start out sure of the wrong labels.
        spread = getattr(stored, "initializer_range", 0.02)
        for part, parameter in getattr(model, "classifier", layer).named_parameters():
            parameter.detach().normal_(std=0 if part.endswith("bias") else spread)
        _announce_new_head(origin, theirs, ours)
    elif rows is None:
        log.info(
            "The head of %s has no names for its labels. They are taken to be, in order: %s.", origin, listed(ours)
        )
    else:
        with torch.no_grad():
            for parameter in layer.parameters():
                parameter.copy_(parameter[rows])


def _gives_logits(module: nn.Module, labels: int) -> bool:
    return isinstance(module, nn.Linear) and module.out_features == labels


def _rows_of(ours: list[str], theirs: list[str]) -> list[int] | None:
    """Returns the stored row of each of our labels, if the two are the same labels in any order and letter case."""
    for spell in (str, str.casefold):
        rows = {spell(label): row for row, label in enumerate(theirs)}
        if len(rows) == len(ours) and rows.keys() == set(map(spell, ours)):
            return [rows[spell(label)] for label in ours]
    return None


def _announce_new_head(origin: str, theirs: list[str], ours: list[str]) -> None:
    log.warning(
        "The head of %s is for another task or other labels (%s), so this run has a new head for %s. "
        "To keep a head, give the data its labels.",
        origin,
        listed(theirs),
        listed(ours),
    )
