"""Measures the memory of `predict --output` at two sizes. `make bench BENCH=predict` measures its speed.

Usage: python -m benchmarks.predict
"""

import os
import tempfile
from pathlib import Path

from benchmarks.speed.first_step import TINY_BERT
from benchmarks.speed.prediction import PredictionWorkload
from benchmarks.speed.turns import run_in_turn

BANKING77 = Path(os.environ.get("PODTRAIN_SHARED", "../shared"), "data/banking77").absolute()


def main(folder: Path) -> None:
    for rows in (10_000, 100_000):
        runner = PredictionWorkload(BANKING77, folder, rows, TINY_BERT).podtrain(".parquet").runner
        run_in_turn([runner])
        peaks = " and ".join(f"{peak / 1e6:,.0f}" for peak in sorted(runner.peaks.values())[-2:])
        print(f"{rows:,} rows to Parquet: {runner.seconds:.0f} s; the processes peak at {peaks} MB", flush=True)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
