"""Muon for a model's hidden matrices, and AdamW for its other weights, as one optimizer. Both are torch's own."""

import contextlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from train_entry.config.optimization import Muon
from train_entry.distributed.devices import has_bf16
from train_entry.models.kernels.onednn import onednn_types

_LORA_LR_RATIO = 3
"""At AdamW's own rate, Muon trains LoRA's thin factors more slowly than AdamW does, and at this multiple as fast."""
_MOMENTUM = "momentum_buffer"
_PRODUCTS = ("matmul", "__matmul__", "mm", "addmm")


class MuonWithAdamW(torch.optim.Optimizer):
    """Holds the groups and the state of both optimizers, and lends each its own for a step.

    A group with `use_muon` has matrices, or stacks of them, whose matrices are then orthogonalized one by one.
    """

    def __init__(self, groups: list[dict[str, Any]], config: Muon, has_lora: bool) -> None:
        placeholder = [torch.zeros(1, 1)]
        self._muon = torch.optim.Muon(
            placeholder,
            lr=config.muon_lr or config.lr * (_LORA_LR_RATIO if has_lora else 1),
            momentum=config.momentum,
            nesterov=config.nesterov,
            ns_steps=config.ns_steps,
            # This scale is the same for a matrix and its transpose, so it also suits GPT-2's Conv1D.
            adjust_lr_fn="match_rms_adamw",
        )
        betas = config.betas[0], config.betas[1]
        self._adamw = torch.optim.AdamW(placeholder, lr=config.lr, betas=betas, eps=config.eps, fused=True)
        super().__init__([(self._muon if each["use_muon"] else self._adamw).defaults | each for each in groups], {})

    @torch.no_grad()
    def step(self, closure: None = None) -> None:  # type: ignore[override]
        # Loading a state dict replaces the groups and the state, so they are lent anew each time.
        self._adamw.param_groups = [group for group in self.param_groups if not group["use_muon"]]
        self._adamw.state = self.state
        self._adamw.step()
        for group in self.param_groups:
            if group["use_muon"]:
                self._step_muon(group)

    def _step_muon(self, group: dict[str, Any]) -> None:
        states: defaultdict[Tensor, Any] = defaultdict(dict)
        for weight in group["params"]:
            if weight.grad is None:
                continue
            if _MOMENTUM not in (state := self.state[weight]):
                state[_MOMENTUM] = torch.zeros_like(weight)
            views = map(_matrices, (weight, weight.grad, state[_MOMENTUM]))
            for matrix, gradient, momentum in zip(*views, strict=True):
                matrix.grad, states[matrix] = gradient, {_MOMENTUM: momentum}
        self._muon.param_groups, self._muon.state = [group | {"params": list(states)}], states
        is_fast = all(map(multiplies_in_bf16, {weight.device for weight in group["params"]}))
        try:
            with contextlib.nullcontext() if is_fast else _ProductsInFp32():
                self._muon.step()
        finally:  # the views would keep a buffer of gradients alive that a new group of ranks replaces
            self._muon.param_groups, self._muon.state = [], defaultdict(dict)


def multiplies_in_bf16(device: torch.device) -> bool:
    """Tells whether the device has instructions for products in bf16."""
    return has_bf16(device) if device.type == "cuda" else torch.bfloat16 in onednn_types()


class _ProductsInFp32(TorchFunctionMode):
    """Multiplies bf16 matrices in fp32 and rounds the result, as bf16 instructions do.

    torch's Newton-Schulz iteration is always in bf16, which a processor without them emulates many times slower.
    """

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, arguments: Sequence[Any] = (), keywords: Any = None
    ) -> Any:
        if getattr(function, "__name__", "") in _PRODUCTS and arguments[0].dtype == torch.bfloat16:
            return function(*(each.float() for each in arguments), **(keywords or {})).bfloat16()
        return function(*arguments, **(keywords or {}))


def _matrices(tensor: Tensor) -> Sequence[Tensor]:
    """Returns views of a matrix, or of each one in a stack."""
    return tensor.detach().unbind() if tensor.ndim == 3 else [tensor.detach()]
