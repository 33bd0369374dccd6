"""The cost of train.exact: wnut-ner on two processes, with and without it, in the same turns.

Usage: python -m benchmarks.exact [MICRO_BATCHES...]
Nothing else may use the loopback device meanwhile, since its counter gives the bytes that are sent.
"""

import os
import statistics
import sys
import tempfile
from pathlib import Path

import psutil

from benchmarks.speed.contenders import STEP, Contender, fresh_output, podtrain
from benchmarks.speed.turns import Runner, run_in_turn
from train_entry import load_experiment

STEPS, PROCESSES = 60, 2


class CountingRunner(Runner):
    """A runner that counts the loopback bytes of the turns in which it makes steps and nothing else."""

    sent = counted_steps = 0

    def take_turn(self, seconds: float) -> bool:
        steps, sent = len(self.times_of(STEP)), _loopback_bytes()
        goes_on = super().take_turn(seconds)
        if steps and (now := len(self.times_of(STEP))) < STEPS:
            self.sent += _loopback_bytes() - sent
            self.counted_steps += now - steps
        return goes_on


def _loopback_bytes() -> int:
    return psutil.net_io_counters(pernic=True)["lo"].bytes_sent


def contender(scratch: Path, micro_batches: int, exact: bool) -> Contender:
    keys = {"train.max_steps": STEPS, "train.micro_batches": micro_batches, "train.exact": exact, "train.threads": 1}
    keys |= {"train.device": "cpu", "logging.every_steps": 1, "output": fresh_output(scratch)}
    file = Path(os.environ.get("PODTRAIN_SHARED", "../shared"), "experiments/wnut-ner.yaml")
    plain = podtrain(load_experiment(file, keys), PROCESSES)
    return Contender(CountingRunner(plain.runner.command), plain.output, is_podtrain=True)


def main(scratch: Path, counts: list[int]) -> None:
    print("| `micro_batches` | Time with it | Peak MB of a process, without and with | MB that it sends in a step |")
    print("|---|---|---|---|")
    for count in counts:
        plain, exact = pair = [contender(scratch, count, exact) for exact in (False, True)]
        run_in_turn([each.runner for each in pair], STEP)
        extra = [without / with_it - 1 for without, with_it in zip(plain.rates(), exact.rates(), strict=True)]
        time = f"{statistics.median(extra):+.0%} ({min(extra):+.0%} to {max(extra):+.0%})"
        peaks = " and ".join(f"{max(each.runner.peaks.values()) / 1e6:,.0f}" for each in pair)
        sent = " and ".join(f"{each.runner.sent / each.runner.counted_steps / PROCESSES / 1e6:.0f}" for each in pair)
        print(f"| {count} | {time} | {peaks} | {sent} |", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        main(Path(folder), [int(count) for count in sys.argv[1:]] or [2, 4, 8, 16])
