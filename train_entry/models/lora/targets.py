"""Chooses what trains under LoRA: the layers that get an adapter, the modules that train whole, and tokens' rows."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from train_entry.distributed.autocasting import is_expert_stack
from train_entry.errors import InputError, listed, quoted
from train_entry.models.config import ALL_LINEAR, Lora

_KEY = "model.lora.targets"
_UNFUSED_NAMES = {"gate_up_proj": ("gate_proj", "up_proj", "w1", "w3"), "down_proj": ("w2",)}


@dataclass(frozen=True)
class Targets:
    """The full names of what gets an adapter."""

    layers: list[str]
    parameters: list[str]
    """The matrices that are no layers: a mixture's stacks of experts, and its routers."""

    def adapter_size(self, model: Any, keys: Lora) -> int:
        """Returns the number of weights in an adapter for them."""
        layers = [model.get_submodule(name) for name in self.layers]
        weights = [*(layer.weight for layer in layers), *map(model.get_parameter, self.parameters)]
        magnitudes = sum(layer.weight.shape[isinstance(layer, Conv1D)] for layer in layers) if keys.use_dora else 0
        return keys.rank * sum(weight.shape[:-2].numel() * sum(weight.shape[-2:]) for weight in weights) + magnitudes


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


def choose_targets(model: Any, targets: str | Sequence[str], left_out: Sequence[str], adapts_experts: bool) -> Targets:
    """Returns what `targets` chooses outside the modules that are `left_out`.

    `all-linear` takes no router, since a changed one sends tokens to experts that were not trained for them. Without
    `adapts_experts`, only linear layers are chosen, and a router that is one counts as any other.
    """
    prefixes = tuple(f"{name}." for name in left_out)
    modules = {name: module for name, module in model.named_modules() if not f"{name}.".startswith(prefixes)}
    layers = {name: module for name, module in modules.items() if isinstance(module, nn.Linear | Conv1D)}
    stacks = _expert_stacks(modules) if adapts_experts else []
    routers = _routers(modules, stacks)
    if targets == ALL_LINEAR:
        head = model.get_output_embeddings()
        return Targets([name for name, layer in layers.items() if layer is not head and name not in routers], stacks)

    bare_routers = {f"{name}.weight": [name] for name in routers if name not in layers}
    names_of = {name: [name] for name in layers} | {name: _names_of_stack(name) for name in stacks} | bare_routers
    chosen: set[str] = set()
    for target in [targets] if isinstance(targets, str) else targets:
        chosen.update(_matching(names_of, target, may_be_regex=isinstance(targets, str)))
    for name in chosen & layers.keys():
        if layers[name].weight is model.get_input_embeddings().weight:
            raise InputError(
                f"{_KEY}: {name} shares its weights with the embeddings, so its adapter could not be merged. "
                "Leave it out."
            )
    return Targets(*([name for name in kind if name in chosen] for kind in (layers, [*stacks, *bare_routers])))


def _expert_stacks(modules: Mapping[str, nn.Module]) -> list[str]:
    return [
        f"{owner}.{name}"
        for owner, module in modules.items()
        for name, weight in module.named_parameters(recurse=False)
        if is_expert_stack(module, weight.shape)
    ]


def _routers(modules: Mapping[str, nn.Module], stacks: Sequence[str]) -> list[str]:
    """Names the modules with the matrices that choose among these experts. Gemma 4's lies inside its router."""
    blocks = {name.rsplit(".", 2)[0] for name in stacks}
    prefixes = tuple(f"{block}.{router}." for block in blocks for router in ("gate", "router"))
    return [
        name
        for name, module in modules.items()
        if f"{name}.".startswith(prefixes) and getattr(getattr(module, "weight", None), "ndim", 0) == 2
    ]


def _names_of_stack(name: str) -> list[str]:
    """Returns a stack's name, its module's, and those that its matrices have where each expert is a module."""
    owner, _, own = name.rpartition(".")
    return [name, owner, *(f"{owner}.{other}" for other in _UNFUSED_NAMES.get(own, ()))]


def _matching(names_of: Mapping[str, list[str]], target: str, may_be_regex: bool) -> list[str]:
    found = [key for key, names in names_of.items() if any(f".{name}".endswith(f".{target}") for name in names)]
    if not found and may_be_regex:
        found = [key for key, names in names_of.items() if any(re.fullmatch(target, name) for name in names)]
    if not found:
        ends = dict.fromkeys(name.rpartition(".")[2] for names in names_of.values() for name in names[:2])
        raise InputError(
            f"{_KEY}: {quoted(target)} matches no linear layer. Choose from: {listed(ends, 30)}. "
            f"A regular expression must match a whole name, such as {next(iter(names_of), '')}."
        )
    return found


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
