"""A classifier and a file of texts, set up so that `podtrain predict` and transformers' `pipeline` do the same work."""

import csv
import itertools
import json
import sys
from collections.abc import Mapping
from pathlib import Path

import torch

from benchmarks.speed.contenders import Contender, fresh_output
from benchmarks.speed.report import Measured
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry import Trainer
from train_entry.supervision.torchrun import ALLOCATOR

MINI_LM = "sentence-transformers/all-MiniLM-L6-v2"


class PredictionWorkload:
    """Classifies Banking77's training texts, over and over until there are `rows` of them."""

    def __init__(self, banking77: Path, scratch: Path, rows: int, pretrained: str = MINI_LM) -> None:
        self.scratch, self.run = scratch, fresh_output(scratch)
        data = {"train": banking77 / "test.csv", "label": "category"}
        values = {"name": "predict", "task": "classification", "output": self.run, "train": {"max_steps": 2}}
        Trainer(values | {"model": {"pretrained": pretrained}, "data": data}).fit()
        with (banking77 / "train.csv").open(newline="", encoding="utf-8") as source:
            texts = itertools.cycle([row["text"] for row in csv.DictReader(source)])
        self.data = self.run.with_suffix(".csv")
        with self.data.open("w", newline="", encoding="utf-8") as target:
            csv.writer(target).writerows([("id", "text"), *zip(range(rows), texts, strict=False)])

    def podtrain(self, suffix: str = ".jsonl", environment: Mapping[str, str] | None = None) -> Contender:
        output = fresh_output(self.scratch).with_suffix(suffix)
        command = [sys.executable, "-P", "-m", "launcher", "predict", self.run, "--data", self.data, "-o", output]
        return Contender(Runner(command, environment), output, is_podtrain=True)

    def pipeline(self) -> Contender:
        batch_size = 128 if torch.cuda.is_available() else 16  # on CPU, larger batches lose to their padding
        output = fresh_output(self.scratch).with_suffix(".jsonl")
        command = [sys.executable, "-m", "benchmarks.speed.peers.pipeline", self.run / "model", self.data, output]
        return Contender(Runner([*command, batch_size], ALLOCATOR), output, is_podtrain=False)


def time_predictions(rounds: list[dict[str, Contender]]) -> dict[str, Measured]:
    """Times whole commands. A contender's quality is how far its probabilities are from the last contender's."""
    for contenders in rounds:
        run_in_turn([each.runner for each in contenders.values()])
    reference, results = _probabilities(list(rounds[0].values())[-1]), {}
    for name, first in rounds[0].items():
        difference = max(abs(one - other) for one, other in zip(_probabilities(first), reference, strict=True))
        seconds = [each[name].runner.seconds for each in rounds]
        results[name] = Measured(seconds, "s", first.runner, f"differs by {difference:.0e}" if difference else "")
    return results


def _probabilities(contender: Contender) -> list[float]:
    return [json.loads(line)["probability"] for line in contender.output.read_text().splitlines()]
