"""Warns of weights that get no gradient, since weight decay shrinks them all the same."""

import torch
from torch import Tensor, nn

from train_entry.console import log
from train_entry.distributed.sharding.weights import local_piece
from train_entry.errors import listed

WATCHED_STEPS = 10
"""An adapter's first gradients are zero, and some models skip layers at random."""


def warn_of_unused_weights(optimizer: torch.optim.Optimizer, model: nn.Module) -> None:
    """Has the optimizer name the decayed weights whose gradient is zero in all its first steps.

    Embeddings are left out, because most of their rows get none in any step.
    """
    decayed = {weight for group in optimizer.param_groups if group.get("weight_decay") for weight in group["params"]}
    tables = {each.weight for each in model.modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)}
    pieces = {name: local_piece(weight) for name, weight in model.named_parameters() if weight not in tables}
    watched = {name: piece for name, piece in pieces.items() if piece in decayed and piece.numel()}
    norms: list[Tensor] = []

    def watch(*_: object) -> None:
        if len(norms) == WATCHED_STEPS:
            return
        gradients = [piece.new_zeros(1) if piece.grad is None else piece.grad for piece in watched.values()]
        norms.append(torch.stack([norm.to(gradients[0].device) for norm in torch._foreach_norm(gradients)]))
        if len(norms) == WATCHED_STEPS:
            is_used = torch.stack(norms).any(0).tolist()
            if unused := [name for name, used in zip(watched, is_used, strict=True) if not used]:
                log.warning(
                    "In %d steps, no gradient has reached %s, which optimizer.weight_decay shrinks all the same. If "
                    "you need them later, set it to 0, or freeze them.",
                    WATCHED_STEPS,
                    listed(unused),
                )

    if watched:
        optimizer.register_step_pre_hook(watch)
