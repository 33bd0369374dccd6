"""Finds the weights that Muon suits: the matrices that map one hidden state to another."""

import re

from torch import nn

from train_entry.distributed.autocasting import is_conv1d

_HEAD = re.compile(r"(^|_)(heads?|classifier)$")


def hidden_matrices(model: nn.Module) -> set[int]:
    """Returns the ids of the weights of linear layers, of LoRA's factors, and of a mixture's stacks of experts.

    In a model that has a list of blocks, only those inside the blocks count. Heads and routers are left out, since
    their rows stand for labels, tokens or experts, and so is a weight that an embedding shares.
    """
    modules = list(model.named_modules())
    linears = [module for _, module in modules if _is_linear(module)]
    blocks = [block for _, each in modules if isinstance(each, nn.ModuleList) for block in each if _is_block(block)]
    hidden = {id(weight) for part in blocks or [model] for weight in _matrices_in(part)}

    others = linears[-1:] + [each for _, each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag)]
    for _, parent in modules:
        for name, child in parent.named_children():
            is_router = name == "router" or (name == "gate" and hasattr(parent, "experts"))
            if is_router or (not blocks and _HEAD.search(name)):
                others.append(child)
    return hidden - {id(weight) for module in others for weight in module.parameters()}


def _is_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) or is_conv1d(module)


def _is_block(module: nn.Module | None) -> bool:
    return module is not None and len(_matrices_in(module)) > 1


def _matrices_in(part: nn.Module) -> list[nn.Parameter]:
    found = []
    for module in part.modules():
        is_linear = _is_linear(module) or isinstance(module, nn.MultiheadAttention)
        dimensions = 2 if is_linear else 3 if "Experts" in type(module).__name__ else None
        found += [
            each for each in module.parameters(recurse=False) if each.ndim == dimensions and min(each.shape[-2:]) > 1
        ]
    return found
