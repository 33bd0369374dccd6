"""A weight that gets no gradient does not decay in silence."""

import pytest
import torch
from torch import nn

from train_entry.config.optimization import Adam
from train_entry.optim.optimizers import build_optimizer
from train_entry.optim.unused_weights import WATCHED_STEPS


@pytest.mark.parametrize("weight_decay", [0, 0.1])
def test_only_the_decayed_weights_that_no_step_has_used_are_named_and_only_once(caplog, weight_decay):
    model = nn.ModuleDict({name: nn.Linear(2, 2) for name in ("always", "once", "never")})
    model["table"] = nn.Embedding(3, 2)
    optimizer = build_optimizer(Adam(weight_decay=weight_decay), model)
    for step in range(2 * WATCHED_STEPS):
        for weight in model.parameters():
            weight.grad = torch.zeros_like(weight)
        sum(model[name](torch.ones(2)).sum() for name in ["always", "once"][: 1 + (step == 3)]).backward()
        optimizer.step()
    assert len(caplog.messages) == (1 if weight_decay else 0)
    assert all("reached never.weight, which" in message for message in caplog.messages)
