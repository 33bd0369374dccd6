"""Measures podtrain beside its peers, and prints the tables of docs/performance.md."""

import argparse
import os
import sys
import tempfile
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks.speed.baseline import BaselineBench
from benchmarks.speed.workloads import BF16, Bench
from train_entry.distributed.devices import has_bf16

TRAINING = ["wnut-ner", "wikitext-mlm", "banking77-classify", "gsm8k-lora", "gsm8k-qlora", "phoenix-t5"]
"""The workloads that train in bf16 if their name ends in `-bf16`."""
NAMES = [*TRAINING, "emobank-probe", "distillation", "scaling", "start-up", "first-step", "predict"]
NAMES += ["generation", "samples", "merge", "merge-wide"]
FOR_BF16 = ["gsm8k-lora-bf16", "gsm8k-qlora-bf16", "wnut-ner-bf16"]
FOR_GPUS = ["bert-base"]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.speed", description=__doc__)
    usual = NAMES + FOR_BF16 * _has_bf16() + FOR_GPUS * torch.cuda.is_available()
    more = f"Any of the first {len(TRAINING)} trains in bf16 with {BF16} after its name."
    parser.add_argument("workloads", nargs="*", help=f"By default all: {', '.join(usual)}. {more}")
    parser.add_argument("--steps", type=int, help="Shortens the runs: a multiple of 150, or 12 for GSM8K.")
    parser.add_argument("--rounds", type=int, default=3, help="How often a whole command is timed.")
    parser.add_argument("--rows", type=int, default=10_000, help="The most rows to classify or to generate for.")
    parser.add_argument("--new-tokens", type=int, default=128, help="How many tokens each prompt generates.")
    parser.add_argument("--no-scores", action="store_true", help="Saves the time of scoring the trained models.")
    parser.add_argument("--baseline", type=Path, metavar="CHECKOUT", help="Another podtrain, in place of the peers.")
    arguments = parser.parse_args()
    if unknown := set(arguments.workloads) - {*NAMES, *FOR_GPUS, *(name + BF16 for name in TRAINING)}:
        parser.error(f"there is no workload {min(unknown)}")
    names = arguments.workloads or usual
    if arguments.baseline:  # these have no figure but against their peer
        names = [name for name in names if not name.startswith("merge")]
    if arguments.baseline and not (arguments.baseline / "launcher").is_dir():
        parser.error(f"{arguments.baseline} is no checkout of podtrain")
    experiments = Path(os.environ.get("PODTRAIN_SHARED", "../shared"), "experiments").absolute()
    if not experiments.is_dir():
        parser.error(f"{experiments} is absent. Set PODTRAIN_SHARED to the folder that holds experiments/ and data/")

    has_gpu = torch.cuda.is_available()
    with tempfile.TemporaryDirectory() as scratch:
        overrides = {"train.max_steps": arguments.steps} if arguments.steps else {}
        sizes = arguments.rounds, arguments.rows, arguments.new_tokens
        bench = Bench(experiments, Path(scratch), overrides, *sizes, not arguments.no_scores)
        try:
            for name in names:
                print(f"Measuring {name}.", file=sys.stderr, flush=True)
                own = bench.in_bf16() if name.endswith(BF16) else bench
                measurer = BaselineBench(own, arguments.baseline.absolute()) if arguments.baseline else own
                getattr(measurer, name.removesuffix(BF16).replace("-", "_"))()
        finally:  # what was measured is not lost to a later failure
            print(bench.report)
    device = torch.cuda.get_device_name() if has_gpu else f"{torch.get_num_threads()} CPU threads"
    print(f"\n{device}; {', '.join(f'{name} {version(name)}' for name in ('torch', 'transformers'))}.")


def _has_bf16() -> bool:
    if torch.cuda.is_available():
        return has_bf16(torch.device("cuda"))
    return bool(torch.cpu._is_avx512_bf16_supported() or torch.cpu._is_amx_tile_supported())


if __name__ == "__main__":
    main()
