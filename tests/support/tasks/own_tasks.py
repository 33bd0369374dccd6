"""Tasks and an optimizer that do the unusual things which a user's own may do."""

import random

import numpy as np
import torch
from torch import nn

from train_entry import Splits, Task


class _RestlessModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(3, 4, sparse=True)
        self.norm = nn.BatchNorm1d(4)
        self.narrow = nn.Linear(4, 4, dtype=torch.bfloat16)
        self.head = nn.Linear(4, 1)
        self.wide = nn.Parameter(torch.full((1,), random.random(), dtype=torch.float64))
        self.register_buffer("mean", torch.zeros(4))

    def forward(self, ids):
        hidden = self.norm(self.table(ids).sum(1)) - self.mean
        if self.training:
            self.mean = 0.9 * self.mean + 0.1 * hidden.detach().amax(0)
            hidden = hidden * random.uniform(0.5, 1) * np.random.uniform(0.5, 1)
        return self.head(self.narrow(hidden.bfloat16()).float()) * self.wide


class Restless(Task):
    """It has running statistics, a sparse gradient with repeated rows, three dtypes, and draws from every generator."""

    def splits(self):
        ids = torch.randint(3, (60, 5), generator=torch.Generator().manual_seed(0))
        return Splits(list(ids[:48]), list(ids[48:]))

    def build_model(self):
        return _RestlessModel()

    def batch(self, data, draw):
        ids = super().batch(data, draw)
        return ids, ids.float().mean(1, keepdim=True) + torch.rand(len(ids), 1)

    def counts(self, batch):
        return {"loss": len(batch[0])}

    def forward(self, model, batch):
        return model(batch[0]).float()

    def losses(self, output, batch):
        return {"loss": (output.double() - batch[1]).square().sum()}


class NoisySgd(torch.optim.SGD):
    def __init__(self, params, lr):
        super().__init__(params, lr)

    @torch.no_grad()
    def step(self):
        super().step()
        for group in self.param_groups:
            for weight in group["params"]:
                weight.add_(torch.randn_like(weight), alpha=1e-3)
