"""The auxiliary loss that balances the load on a mixture of experts.

It is experts * sum(share * probability), where an expert's share of the routers' choices and its mean probability are
both taken over the whole batch. Only the probabilities have a gradient. So once the shares are known, the loss is a sum
over tokens, which micro-batches and processes can divide in any way.
"""

import contextlib
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from train_entry.errors import InputError

_ATTRIBUTE = "podtrain_balancing"
_WITH_ANOTHER_FORMULA = ("doge", "nllb-moe", "switch_transformers")


@dataclass(frozen=True)
class Balancing:
    """What a model's config says about its balancing loss."""

    weight: float
    experts: int
    experts_per_token: int

    def attach_to(self, model: Any) -> None:
        """Has the model's scores in training include its `routing`."""
        vars(model)[_ATTRIBUTE] = self

    def routing(self, router_logits: Sequence[Tensor], rows: Tensor) -> Tensor:
        """Returns each expert's choices and its probabilities, summed over the layers and the tokens: (2, experts).

        `router_logits` has (positions, experts) for each layer, and `rows`, (tokens,), each token's position.
        """
        total = torch.zeros(2, self.experts, device=rows.device)
        for logits in router_logits:
            probabilities = logits.to(rows.device).flatten(0, -2).index_select(0, rows).softmax(-1)
            chosen = probabilities.topk(self.experts_per_token).indices
            choices = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0)
            total = total + torch.stack([choices.float().sum(0), probabilities.float().sum(0)])
        return total

    def shares(self, choices: Tensor) -> Tensor:
        """Returns the share of the whole batch's tokens that goes to each expert, from their summed choices."""
        return choices * self.experts_per_token / choices.sum()

    def loss_sum(self, routing: Tensor, shares: Tensor, token_count: int) -> Tensor:
        """Returns the loss of some tokens with this `routing`, summed over them."""
        choices, probabilities = routing
        layers = choices.sum() / (self.experts_per_token * token_count)
        return self.experts * (shares.to(probabilities) * probabilities).sum() / layers.detach()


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


def balancing_of(model: Any) -> Balancing | None:
    """Returns the balancing loss that the model trains with, if it has one."""
    return vars(model).get(_ATTRIBUTE)


@contextlib.contextmanager
def recording_routers(model: Any) -> Iterator[list[Sequence[Tensor]]]:
    """Yields a list that gets the routers' logits of each pass through the model that asks for them."""
    passes: list[Sequence[Tensor]] = []

    def record(module: Any, arguments: Any, keywords: dict[str, Any], output: Any) -> None:
        if keywords.get("output_router_logits"):
            passes.append(output.router_logits)

    with model.register_forward_hook(record, with_kwargs=True):
        yield passes
