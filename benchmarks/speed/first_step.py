"""A tiny experiment, and a script of the same, for timing the way to the first step."""

import csv
import sys
from pathlib import Path
from typing import Any

from benchmarks.speed.turns import Runner
from train_entry.supervision.torchrun import ALLOCATOR

TINY_BERT = "google/bert_uncased_L-2_H-128_A-2"


def tiny_experiment(banking77: Path, folder: Path, pretrained: str) -> dict[str, Any]:
    """Writes every tenth row of Banking77's training file to `folder`, and returns an experiment on those."""
    with (banking77 / "train.csv").open(newline="", encoding="utf-8") as file:
        header, *rows = csv.reader(file)
    with (folder / "tiny.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([header, *rows[::10]])
    return {
        "task": "classification",
        "model": {"pretrained": pretrained},
        "data": {"train": str(folder / "tiny.csv"), "text": "text", "label": "category"},
        "train": {"max_steps": 2, "batch_size": 32},
        "logging": {"every_steps": 1},
    }


def script_for(values: dict[str, Any]) -> Runner:
    arguments = values["model"]["pretrained"], values["data"]["train"]
    return Runner([sys.executable, "-m", "benchmarks.speed.peers.first_step", *arguments], ALLOCATOR)
