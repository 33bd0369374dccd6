"""A user's task whose predictions are slow enough to be evicted in. Pods import this file alone."""

import secrets
import time

import torch

from train_entry import Task

_PROCESS = secrets.token_hex(4)


class Doubling(Task):
    def read(self, path, labelled=True):
        return [int(line) for line in path.read().splitlines()]

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch[:, None].float())

    def losses(self, output, batch):
        return {"loss": output.sum()}

    def shown(self, example):
        return {"number": example}

    def predictions(self, model, batch):
        time.sleep(0.25)
        return [{"prediction": 2 * number, "pod": _PROCESS} for number in batch.tolist()]
