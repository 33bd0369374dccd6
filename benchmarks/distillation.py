"""Accuracy on Banking77 of a teacher, of a small student alone, and of that student distilled, over three seeds.

Usage: python benchmarks/distillation.py FOLDER_OF_EXPERIMENTS
"""

import sys
import tempfile
from pathlib import Path
from typing import Any

from train_entry import Trainer, load_experiment


def best_accuracy(file: Path, overrides: dict[str, Any]) -> float:
    trainer, scores = Trainer(load_experiment(file, overrides)), []
    while not trainer.finished:
        scores.append(trainer.step().metrics["accuracy"])
    return max(scores)


def main(experiments: Path, runs: Path) -> None:
    for seed in (17, 18, 19):
        teacher = runs / f"teacher-{seed}"
        # The distilled student takes its weight decay from the teacher, so the one alone is given the same.
        variants: dict[str, tuple[str, dict[str, Any]]] = {
            "teacher": ("classify", {}),
            "alone": ("distill", {"distill": None, "optimizer.weight_decay": 0.01}),
            "distilled": ("distill", {"distill.teacher": teacher}),
        }
        for name, (file, overrides) in variants.items():
            overrides |= {"seed": seed, "output": runs / f"{name}-{seed}"}
            print(seed, name, f"{best_accuracy(experiments / f'banking77-{file}.yaml', overrides):.4f}", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(sys.argv[1]), Path(scratch))
