"""Muon beside AdamW at the same learning rate: the scores of an experiment, and the time of a step.

Usage: python -m benchmarks.muon EXPERIMENT.yaml [SEED...]
"""

import statistics
import sys
import tempfile
from pathlib import Path

from train_entry import Trainer, load_experiment
from train_entry.runs.folder import RunFolder


def main(scratch: Path, file: str, seeds: list[int]) -> None:
    print("| Optimizer | Seed | Validation loss | `validation.metric` | Median ms of a step |")
    print("|---|---|---|---|---|")
    for seed in seeds:
        for name in ("adamw", "muon"):
            keys = {"optimizer.type": name, "seed": seed, "output": scratch / f"{name}-{seed}"}
            experiment = load_experiment(file, keys | {"data.cache": scratch / "cache"})
            metrics = Trainer(experiment).fit().metrics
            seconds = [row["seconds"] for row in RunFolder(experiment.output).history() if row["split"] == "train"]
            scores = f"{metrics['loss']:.3f} | {metrics[experiment.validation.metric]:.3f}"
            print(f"| {name} | {seed} | {scores} | {1000 * statistics.median(seconds):.0f} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), sys.argv[1], [int(seed) for seed in sys.argv[2:]] or [17])
