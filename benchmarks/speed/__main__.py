"""Measures podtrain beside its peers, and prints the tables of docs/performance.md."""

import argparse
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed.baseline import BaselineBench
from benchmarks.speed.workloads import Bench

NAMES = ["wnut-ner", "wikitext-mlm", "banking77-classify", "emobank-probe", "distillation", "scaling", "start-up"]
NAMES += ["first-step", "gsm8k-lora", "phoenix-t5"]
FOR_GPUS = ["bert-base"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"By default all: {', '.join(NAMES)}, and on a GPU bert-base.")
    parser.add_argument("--steps", type=int, help="Shortens the runs: a multiple of 150, or 12 for gsm8k-lora.")
    parser.add_argument("--rounds", type=int, default=3, help="How often a whole command is timed.")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="Another podtrain, in place of the peers.")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {*NAMES, *FOR_GPUS}:
        parser.error(f"there is no workload {min(unknown)}")
    names = arguments.workloads or NAMES + FOR_GPUS * torch.cuda.is_available()
    if arguments.baseline and not (arguments.baseline / "launcher").is_dir():
        parser.error(f"{arguments.baseline} is no checkout of podtrain")
    experiments = Path(os.environ.get("PODTRAIN_SHARED", "../shared"), "experiments").absolute()
    if not experiments.is_dir():
        parser.error(f"{experiments} is absent. Set PODTRAIN_SHARED to the folder that holds experiments/ and data/")

    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        overrides = {"train.max_steps": arguments.steps} if arguments.steps else {}
        bench = Bench(experiments, Path(scratch), overrides, arguments.rounds)
        measurer = BaselineBench(bench, arguments.baseline.absolute()) if arguments.baseline else bench
        try:
            for name in names:
                print(f"Measuring {name}.", file=sys.stderr, flush=True)
                getattr(measurer, name.replace("-", "_"))()
        finally:  # what was measured is not lost to a later failure
            print(bench.report)
    device = torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{device}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers'))}.")
    if bench.matmul_rates:
        print(f"Matrix rate, GFLOP/s: {', '.join(f'{rate / 1e9:,.0f}' for rate in bench.matmul_rates)}.")


if __name__ == "__main__":
    main()
