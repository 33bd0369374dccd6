"""A user's task that fits a line, and misbehaves as its keys say. Pods import this file alone."""

import os
import sys
import time

import torch

from train_entry import DataPath, DataSection, InputError, Section, Task


def environment():
    return " ".join(f"{name}={value}" for name, value in os.environ.items() if name.startswith(("PLANTED", "AWS")))


class Line(Task):
    class Model(Section):
        trouble: str = "none"
        seconds: float = 0

    class Data(DataSection):
        train: DataPath

    def check(self):
        if self.model_keys.trouble == "leak while checking" and "PODTRAIN_EXPERIMENT" in os.environ:
            raise RuntimeError(environment())

    def read(self, path, labelled=True):
        if self.model_keys.trouble == "cut the data" and "RANK" in os.environ:
            path.write(path.read()[:20])
        return [torch.tensor([float(line)]) for line in path.read().split()]

    def build_model(self):
        if self.model_keys.trouble == "hang while loading":
            time.sleep(3600)
        deadline = time.monotonic() + self.model_keys.seconds
        while self.model_keys.trouble == "load slowly" and time.monotonic() < deadline:
            sum(range(1000))
        return torch.nn.Linear(1, 1)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        match self.model_keys.trouble:
            case "step slowly":
                time.sleep(self.model_keys.seconds)
            case "talk a lot":
                print("x" * 100_000)
                time.sleep(0.05)
            case "leak in a crash":
                print(environment())
                print(os.environ["PLANTED_DATABASE_URL"].split(":")[2].split("@")[0], file=sys.stderr)
                raise RuntimeError(environment())
            case "leak in a refusal":
                raise InputError(environment())
            case "out of memory":
                raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB.")
            case "many lines":
                raise RuntimeError("NCCL error: unhandled system error\nLast error:\nError while creating /dev/shm/x")
        return model(batch)

    def losses(self, output, batch):
        return {"loss": (output - 2 * batch).square().sum()}


def line_experiment(folder, trouble="none", seconds=0, **sections):
    (folder / "numbers.txt").write_text("".join(f"0.{number:02d}\n" for number in range(40)))
    return {
        "name": "line",
        "task": "troubled_task:Line",
        "output": str(folder / "run"),
        "model": {"trouble": trouble, "seconds": seconds},
        "data": {"train": str(folder / "numbers.txt")},
        "train": {"max_steps": 4, "batch_size": 8},
        "logging": {"every_steps": 1},
        **sections,
        "cluster": {"code": os.path.dirname(__file__), **sections.get("cluster", {})},  # noqa: PTH120
    }
