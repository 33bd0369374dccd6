"""How long the loop stands still for a checkpoint, beside a synchronous `torch.save` to the same store.

Usage: python benchmarks/checkpoint_stall.py s3://BUCKET/PREFIX
"""

import random
import statistics
import sys
import tempfile
import threading
import time
from pathlib import Path

import fsspec
import psutil
import torch

from train_entry import Trainer, load_experiment

FEATURES, HIDDEN, ROUNDS = 1000, 24_000, 6


def private_bytes() -> int:
    memory = psutil.Process().memory_info()
    return memory.rss - memory.shared


def main(url: str, folder: Path) -> None:
    names = [f"x{index}" for index in range(FEATURES)]
    rows = [[*names, "y"]] + [[f"{random.random():.4f}" for _ in range(FEATURES + 1)] for _ in range(10)]
    (folder / "data.csv").write_text("\n".join(map(",".join, rows)))
    values = {
        "name": "stall",
        "task": "probe",
        "output": f"{url}/{int(time.time())}",
        "model": {"type": "double_linear", "dim_hidden": HIDDEN},
        "data": {"train": folder / "data.csv", "features": names, "targets": "y"},
        "train": {"max_steps": 1000},
        "optimizer": {"lr": 1e-6},
        "checkpoint": {"keep": 1},
    }
    trainer = Trainer(load_experiment(values))
    loop = trainer._loop  # the stall is a part of the loop that the API does not time
    optimizer = loop.module.optimizer
    loop.train_step()
    before, peak, watching = private_bytes(), [0], True

    def watch() -> None:
        while watching:
            peak[0] = max(peak[0], private_bytes())
            time.sleep(0.01)

    threading.Thread(target=watch, daemon=True).start()
    stalls, saves = [], []
    for _ in range(ROUNDS):
        loop.state.progress.step += 1
        started = time.perf_counter()
        loop.checkpoint()
        stalls.append(time.perf_counter() - started)
        loop.output.uploader.flush()
    watching = False
    for _ in range(ROUNDS):
        started = time.perf_counter()
        with fsspec.open(f"{values['output']}/torch.pt", "wb") as file:
            torch.save({"model": trainer.model.state_dict(), "optimizer": optimizer.state_dict()}, file)
        saves.append(time.perf_counter() - started)
    trainer.close()

    size = 3 * sum(parameter.nbytes for parameter in trainer.model.parameters())
    print(f"state: {size / 1e6:.0f} MB; peak extra memory: {(peak[0] - before) / 1e6:.0f} MB")
    for name, seconds in (("podtrain", stalls), ("torch.save", saves)):
        spread = f"{min(seconds):.3f} to {max(seconds):.3f}, first {seconds[0]:.3f}"
        print(f"{name}: median {statistics.median(seconds):.3f} s, {spread}")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(sys.argv[1], Path(scratch))
