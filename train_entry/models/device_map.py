"""`train.device` as a map: one process's model, spread over several devices."""

import itertools
import re
from collections.abc import Iterable, Mapping

import torch
from torch import nn

from train_entry.distributed.devices import to_device
from train_entry.errors import InputError, listed


def apply_device_map(model: nn.Module, devices: Mapping[str, str], home: torch.device) -> None:
    """Moves each outermost module whose name a regex matches. Its inputs go to it, and its outputs come home."""
    vars(model)["is_spread"] = True
    placed: list[str] = []
    unused = dict(devices)
    for name, module in list(model.named_modules())[1:]:
        pattern = next((pattern for pattern in devices if re.fullmatch(pattern, name)), None)
        # A catch-all must not swallow a block, such as `encoder`, that holds what another regex names.
        inner = (f"{name}.{child}" for child, _ in module.named_modules() if child)
        contested = any(re.fullmatch(other, each) for each in inner for other in _up_to(devices, pattern))
        if pattern is None or contested or isinstance(module, nn.ModuleList) or name.startswith(tuple(placed)):
            continue
        placed.append(f"{name}.")
        unused.pop(pattern, None)
        device = torch.device(devices[pattern])
        module.to(device)
        module.register_forward_pre_hook(lambda _, *inputs, there=device: to_device(inputs, there), with_kwargs=True)
        module.register_forward_hook(lambda _, inputs, output: to_device(output, home))
    for pattern in unused:
        names = listed(name for name, _ in model.named_modules() if name.count(".") in (1, 2))
        raise InputError(f"train.device: {pattern!r} places no module. It must match a whole name, such as {names}.")


def _up_to(patterns: Iterable[str], last: str | None) -> Iterable[str]:
    """The earlier patterns, which win."""
    return itertools.takewhile(lambda pattern: pattern != last, patterns)
