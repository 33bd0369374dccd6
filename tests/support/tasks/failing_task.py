"""A user's task that fails at the stage of its start which the variable FAIL_AT names. No key changes for that."""

import os
import signal

import psutil
import torch

from tests.support.tasks.troubled_task import Line, line_experiment
from train_entry import InputError


def reach(stage):
    if os.environ.get("FAIL_AT") == stage:
        raise InputError(f"A mistake showed at the stage {stage}.")


class FailingLine(Line):
    def read(self, path, labelled=True):
        reach("data")
        return super().read(path, labelled)

    def build_model(self):
        reach("model")
        return torch.nn.Sequential(torch.nn.Linear(1, 4), torch.nn.Linear(4, 1))

    def lengths(self, data):
        reach("plan")
        return super().lengths(data)

    def forward(self, model, batch):
        reach("step")
        if os.environ.get("FAIL_AT") == "kill":
            psutil.Process().parent().parent().send_signal(signal.SIGKILL)  # the supervisor of this very worker
            os._exit(1)
        return model(batch) * (torch.nan if os.environ.get("FAIL_AT") == "loss" else 1)


def failing_experiment(folder, **sections):
    """Six steps, with a checkpoint and a validation at every second."""
    values = line_experiment(folder, train={"max_steps": 6, "batch_size": 8}, **sections)
    values["data"]["val"] = values["data"]["train"]
    values["cluster"]["code"] = values["cluster"]["code"].removesuffix("/tests/support")
    steps = {"checkpoint": {"every_steps": 2}, "validation": {"every_steps": 2}}
    return values | steps | {"task": "tests.support.tasks.failing_task:FailingLine"}
