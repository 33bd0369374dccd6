"""The module `pacing` of pods whose run must not finish before a test has stopped it, however quick the machine."""

import os
import time

import torch


class PacedSGD(torch.optim.SGD):
    """Takes a second for each step while the pod's variable PACED is set."""

    def __init__(self, params, lr):
        super().__init__(params, lr=lr)

    def step(self, closure=None):
        time.sleep(1 if os.environ.get("PACED") else 0)
        return super().step(closure)
