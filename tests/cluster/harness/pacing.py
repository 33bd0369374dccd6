"""The module `pacing` of pods whose run must not finish before a test has stopped it, however quick the machine."""

import os
import time

import torch

from train_entry.pod_contract import VERSION


class PacedSGD(torch.optim.SGD):
    """Takes a second for each step while the pod's variable PACED is set, and logs which podtrain it runs under."""

    def __init__(self, params, lr):
        super().__init__(params, lr=lr)
        print(f"podtrain {VERSION} runs what podtrain {os.environ['PODTRAIN_VERSION']} rendered", flush=True)

    def step(self, closure=None):
        time.sleep(1 if os.environ.get("PACED") else 0)
        return super().step(closure)
