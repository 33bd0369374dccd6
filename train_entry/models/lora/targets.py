"""Chooses what trains under LoRA: the layers that get an adapter, the modules that train whole, and tokens' rows."""

import re
from collections.abc import Collection, Sequence
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from train_entry.errors import InputError, listed, quoted
from train_entry.models.config import ALL_LINEAR

_KEY = "model.lora.targets"


def whole_modules(model: Any, new_weights: Collection[str], has_label_head: bool) -> list[str]:
    """Names the modules that train whole: a classifier's or tagger's head, and the others that hold `new_weights`.

    A head that is tied to the embeddings is left out. All that it can lack is its bias, which then stays zero.
    """
    children = model.named_children() if has_label_head else ()
    heads = [name for name, child in children if child is not model.base_model and list(child.parameters())]
    table = model.get_input_embeddings().weight
    weights = dict(model.named_parameters(remove_duplicate=False))
    owners = {name.rpartition(".")[0] for name in new_weights if name in weights and name.split(".")[0] not in heads}
    return heads + [
        name
        for name, module in model.named_modules()
        if name in owners and not list(module.children()) and getattr(module, "weight", None) is not table
    ]


def adapted_layers(model: Any, targets: str | Sequence[str], whole: Sequence[str]) -> list[str]:
    """Returns the full names of the linear layers that `targets` chooses, outside the modules that train `whole`."""
    layers = {
        name: module
        for name, module in model.named_modules()
        if isinstance(module, nn.Linear | Conv1D) and not f"{name}.".startswith(tuple(f"{each}." for each in whole))
    }
    head = model.get_output_embeddings()
    if targets == ALL_LINEAR:
        return [name for name, module in layers.items() if module is not head]
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        found = [name for name in layers if f".{name}".endswith(f".{target}")]
        if not found and isinstance(targets, str):
            found = [name for name in layers if re.fullmatch(target, name)]
        if not found:
            names = listed(dict.fromkeys(name.rpartition(".")[2] for name in layers), 30)
            raise InputError(
                f"{_KEY}: {quoted(target)} matches no linear layer. Choose from: {names}. "
                f"A regular expression must match a whole name, such as {next(iter(layers), '')}."
            )
        chosen.update(found)
    for name in chosen:
        if layers[name].weight is model.get_input_embeddings().weight:
            raise InputError(
                f"{_KEY}: {name} shares its weights with the embeddings, so its adapter could not be merged. "
                "Leave it out."
            )
    return [name for name in layers if name in chosen]


def token_tables(model: Any, whole: Sequence[str], adapted: Sequence[str], has_new_rows: bool) -> list[str]:
    """Names the embeddings and heads in which a token's row trains. peft adds the modules that are tied to them."""
    table, head = model.get_input_embeddings(), model.get_output_embeddings()
    names, others = [], tuple(f"{name}." for name in (*whole, *adapted))
    for name, module in model.named_modules():
        is_table = module is head or (isinstance(module, type(table)) and module.weight.shape == table.weight.shape)
        is_untied = is_table and module.weight is not table.weight
        if is_untied and name in adapted and has_new_rows:
            raise InputError(f"{_KEY}: {name} cannot have an adapter while it learns model.added_tokens. Leave it out.")
        if module is table or (is_untied and not f"{name}.".startswith(others)):
            names.append(name)
    return names
