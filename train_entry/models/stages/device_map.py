"""Spreads one process's model over several devices, when `train.device` is a map."""

import re
from collections.abc import Mapping

import torch
from torch import nn

from train_entry.distributed.devices import to_device
from train_entry.errors import InputError, listed


def apply_device_map(model: nn.Module, devices: Mapping[str, str], main_device: torch.device) -> None:
    """Moves each outermost module whose name matches a regex to that regex's device. The first match wins.

    Hooks move the module's inputs to its device, and its outputs to `main_device`.
    """
    placed_prefixes: list[str] = []
    used_patterns = set()
    for name, module in list(model.named_modules())[1:]:
        pattern = next((pattern for pattern in devices if re.fullmatch(pattern, name)), None)
        if pattern is None or isinstance(module, nn.ModuleList) or name.startswith(tuple(placed_prefixes)):
            continue
        # A catch-all must not swallow a block, such as `encoder`, that holds what an earlier regex names.
        patterns = list(devices)
        if _has_matching_descendant(name, module, patterns[: patterns.index(pattern)]):
            continue
        placed_prefixes.append(f"{name}.")
        used_patterns.add(pattern)
        _place(module, torch.device(devices[pattern]), main_device)
    if unused := [pattern for pattern in devices if pattern not in used_patterns]:
        names = listed(name for name, _ in model.named_modules() if name.count(".") in (1, 2))
        raise InputError(f"train.device: {unused[0]!r} places no module. It must match a whole name, such as {names}.")


def _has_matching_descendant(name: str, module: nn.Module, patterns: list[str]) -> bool:
    descendants = (f"{name}.{child}" for child, _ in module.named_modules() if child)
    return any(re.fullmatch(pattern, descendant) for descendant in descendants for pattern in patterns)


def _place(module: nn.Module, device: torch.device, main_device: torch.device) -> None:
    module.to(device)
    module.register_forward_pre_hook(lambda _, *inputs: to_device(inputs, device), with_kwargs=True)
    module.register_forward_hook(lambda _, inputs, output: to_device(output, main_device))
