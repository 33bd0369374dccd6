"""The auxiliary loss that balances the load on a mixture of experts.

It is experts * sum(share * probability), where an expert's share of the routers' choices and its mean probability are
both taken over the whole batch. Only the probabilities have a gradient. So once the shares are known, the loss is a sum
over tokens, which micro-batches and processes can divide in any way.
"""

import sys
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from train_entry.errors import InputError

_WITH_ANOTHER_FORMULA = ("doge", "nllb-moe", "switch_transformers")


@dataclass(frozen=True)
class Balancing:
    """What a model's config says about its balancing loss."""

    weight: float
    experts: int
    experts_per_token: int

    def choices(self, router_logits: Tensor) -> Tensor:
        """Returns how often the routers chose each expert, (experts,), from their logits, (layers, tokens, experts)."""
        chosen = router_logits.softmax(-1).topk(self.experts_per_token).indices
        return torch.zeros_like(router_logits, dtype=torch.bool).scatter_(-1, chosen, True).sum((0, 1))

    def shares(self, choices: Iterable[Tensor]) -> Tensor:
        """Returns the share of the whole batch's tokens that goes to each expert, from each micro-batch's `choices`."""
        total = torch.stack(list(choices)).sum(0)
        return total * self.experts_per_token / total.sum()

    def loss_sum(self, router_logits: Tensor, shares: Tensor) -> Tensor:
        """Returns the loss of the tokens that have these logits, summed over them."""
        probabilities = router_logits.softmax(-1).float().sum(1).mean(0)
        return self.experts * (shares * probabilities).sum()


def asks_for_balancing(model: Any) -> bool:
    """Tells whether the stock model adds such a loss. Some, as DeepSeek-V3, have the config's key and add none."""
    modules = (sys.modules[cls.__module__] for cls in type(model).__mro__)
    has_one = any(hasattr(module, "load_balancing_loss_func") for module in modules)
    return has_one and bool(getattr(model.config.get_text_config(decoder=True), "output_router_logits", False))


def configured_balancing(model: Any) -> Balancing:
    """Returns the balancing loss of a model that asks for one."""
    config = model.config.get_text_config(decoder=True)
    if config.model_type in _WITH_ANOTHER_FORMULA:
        raise InputError(
            f"The config of this {config.model_type} model asks for a loss of its own kind to balance its experts, "
            "which podtrain cannot compute. To train without it, set model.config.output_router_logits: false."
        )
    # A model that is only a decoder has these values under common names, whatever its config calls them.
    values = model if hasattr(model, "num_experts_per_tok") else config
    weight = values.aux_loss_coef if hasattr(values, "aux_loss_coef") else values.router_aux_loss_coef
    return Balancing(weight, values.num_experts, values.num_experts_per_tok)
