"""LoRA on a mixture's experts, whose matrices lie in one stack for each projection.

peft adds the update to a copy of the whole stack, keeps that copy for the backward pass, and takes the gradient of all
its weights. In bf16 the sum also rounds a young adapter away. Here each token meets its own experts' low-rank factors,
in grouped products like those of the frozen stack.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from train_entry.distributed.autocasting import ROW_MULTIPLE, autocast_type
from train_entry.distributed.forward_wrapping import wrap_forward
from train_entry.models.adaptations import FastPath


def use_low_rank_experts(model: nn.Module, fast_path: FastPath) -> None:
    """Gives each module of experts that has an adapter the forward pass of this module."""
    wrappers: list[Any] = [module for module in model.modules() if _is_wrapper(module)]
    inner = {wrapper.base_layer for wrapper in wrappers}
    for wrapper in wrappers:
        is_new = wrapper not in inner and "forward" not in vars(wrapper)
        if is_new and hasattr(wrapper.get_base_layer(), "_apply_gate"):
            wrap_forward(wrapper, _AdaptedExperts(wrapper, fast_path).forward)


def _is_wrapper(module: nn.Module) -> bool:
    """Tells whether this is peft's layer for one parameter. Those for a module's parameters lie inside each other."""
    return (type(module).__name__, type(module).__module__) == ("ParamWrapper", "peft.tuners.lora.layer")


class _AdaptedExperts:
    """The forward pass of a module of experts, and of peft's layers around it."""

    def __init__(self, outermost: Any, fast_path: FastPath) -> None:
        self._fast_path, self._outermost = fast_path, outermost
        self._adapters: dict[str, Any] = {}
        self._experts = outermost
        while _is_wrapper(self._experts):
            self._adapters[self._experts.parameter_name] = self._experts
            self._experts = self._experts.base_layer
        sizes = [size for weight in self._experts.parameters() if weight.ndim == 3 for size in weight.shape[1:]]
        self._fits_grouped_products = not any(size % ROW_MULTIPLE for size in sizes)

    def forward(self, stock: Callable[..., Any], *inputs: Any, **keywords: Any) -> Any:
        is_active = not (self._outermost.disable_adapters or self._outermost.merged)
        if self._fast_path.is_on and self._fits_grouped_products and is_active and len(inputs) == 3 and not keywords:
            return self._mix(*inputs)
        if not torch.is_grad_enabled():
            return stock(*inputs, **keywords)
        # Recomputed, only one layer's copies of the stacks exist at a time.
        return checkpoint(stock, *inputs, use_reentrant=False, preserve_rng_state=False, **keywords)

    def _mix(self, states: Tensor, chosen: Tensor, shares: Tensor) -> Tensor:
        """Returns (tokens, hidden_size). `chosen` has each token's experts and `shares` their weights, (tokens, k)."""
        experts = self._experts
        expert_of_row, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(experts.num_experts, device=chosen.device)
        ends = torch.searchsorted(expert_of_row, numbers, right=True, out_int32=True)

        rows = states[order // chosen.shape[1]]
        if experts.has_gate:
            rows = experts._apply_gate(self._project("gate_up_proj", rows, expert_of_row, ends))
        else:
            rows = experts.act_fn(self._project("up_proj", rows, expert_of_row, ends))
        rows = self._project("down_proj", rows, expert_of_row, ends)
        if experts.has_post_expert_norm:
            rows = experts._apply_post_expert_norm(rows, expert_of_row)
        by_token = torch.empty_like(rows).index_copy_(0, order, rows).unflatten(0, chosen.shape)
        return (by_token * shares[..., None]).sum(1).to(states.dtype)

    def _project(self, name: str, rows: Tensor, expert_of_row: Tensor, ends: Tensor) -> Tensor:
        """Returns the output of one stack for rows that are sorted by expert. Each expert's rows stop at its `ends`."""
        from transformers.integrations.moe import _grouped_mm  # which loops on a GPU that torch's does not serve

        stack, autocast_dtype = getattr(self._experts, name), autocast_type(rows)
        stack = stack.to(autocast_dtype or stack.dtype)
        output: Tensor = _grouped_mm(rows, stack if self._experts.is_transposed else stack.mT, ends)
        if self._experts.has_bias:
            output = output.add_(getattr(self._experts, f"{name}_bias")[expert_of_row])
        if adapter := self._adapters.get(name):
            a, b = _factors(adapter, autocast_dtype)
            if rows.is_cpu:  # in 16 bits, oneDNN would plan anew for each expert's number of rows
                a, b = a.float(), b.float()
            output = output.add_(_grouped_mm(_grouped_mm(rows, a.mT, ends), b.mT, ends))
        return output


def _factors(adapter: Any, dtype: torch.dtype | None) -> tuple[Tensor, Tensor]:
    """Returns A, (experts, rank, in), and the scaled B, (experts, out, rank), with zeros up to a rank that fits."""
    (name,) = adapter.lora_A
    a, b = (factor[name].weight for factor in (adapter.lora_A, adapter.lora_B))
    a, b = a.to(dtype or a.dtype), b.to(dtype or b.dtype) * adapter.scaling[name]
    a, b = a.unflatten(0, (adapter.num_experts, -1)), b.unflatten(1, (-1, adapter.num_experts)).permute(2, 0, 1)
    if fillers := -a.shape[1] % ROW_MULTIPLE:
        a, b = functional.pad(a, (0, 0, 0, fillers)), functional.pad(b, (0, fillers))
    return a, b.contiguous()
