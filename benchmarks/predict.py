"""`predict --output` beside a batched `pipeline` on the same model, and its memory at two sizes.

Usage: python -m benchmarks.predict
"""

import csv
import itertools
import json
import os
import sys
import tempfile
from pathlib import Path

from benchmarks.speed.turns import Runner, run_in_turn
from train_entry import Trainer
from train_entry.supervision.torchrun import ALLOCATOR

SHARED = Path(os.environ.get("PODTRAIN_SHARED", "../shared")).absolute()
TIMED_ROWS, MEMORY_ROWS = 10_000, (10_000, 100_000)
MODELS = {"speed": "sentence-transformers/all-MiniLM-L6-v2", "memory": "google/bert_uncased_L-2_H-128_A-2"}
BATCH_SIZES = (16, 64)


def with_pipeline(model: str, data: str, output: str, batch_size: str) -> None:
    """Streams the rows through a pipeline, and writes what podtrain does."""
    import transformers

    pipeline = transformers.pipeline("text-classification", model, device="cpu")
    with Path(data).open(newline="", encoding="utf-8") as source, Path(output).open("w") as target:
        rows, again = itertools.tee(csv.DictReader(source))
        results = pipeline((row["text"] for row in again), batch_size=int(batch_size), truncation=True)
        for row, result in zip(rows, results, strict=True):
            print(json.dumps(row | {"prediction": result["label"], "probability": result["score"]}), file=target)


def trained(folder: Path, purpose: str) -> Path:
    data = {"train": SHARED / "data/banking77/test.csv", "label": "category"}
    values = {"name": purpose, "task": "classification", "output": folder / purpose, "train": {"max_steps": 5}}
    Trainer(values | {"model": {"pretrained": MODELS[purpose]}, "data": data}).fit()
    return folder / purpose


def texts(folder: Path, count: int) -> Path:
    """Writes Banking77's training texts, over and over."""
    with (SHARED / "data/banking77/train.csv").open(newline="", encoding="utf-8") as source:
        rows = itertools.cycle(row["text"] for row in list(csv.DictReader(source)))
    with (folder / f"{count}.csv").open("w", newline="", encoding="utf-8") as target:
        csv.writer(target).writerows([("id", "text"), *zip(range(count), rows, strict=False)])
    return folder / f"{count}.csv"


def with_podtrain(run: Path, data: Path, output: Path, processes: int = 1) -> Runner:
    return Runner(
        [sys.executable, "-m", "launcher", "predict", run, "--data", data, "-o", output, "--procs", processes]
    )


def measure_speed(folder: Path) -> None:
    run, data = trained(folder, "speed"), texts(folder, TIMED_ROWS)
    runners = {
        f"podtrain, --procs {count}": with_podtrain(run, data, folder / f"ours-{count}.jsonl", count)
        for count in (1, 2)
    }
    for size in BATCH_SIZES:
        output = folder / f"theirs-{size}.jsonl"
        command = [sys.executable, "-m", "benchmarks.predict", run / "model", data, output, size]
        runners[f"pipeline, batches of {size}"] = Runner(command, ALLOCATOR)
    run_in_turn(list(runners.values()))
    for name, runner in runners.items():
        print(f"{name}: {runner.seconds:.1f} s for {TIMED_ROWS:,} rows, with its start", flush=True)
    ours, theirs = (
        map(json.loads, (folder / name).read_text().splitlines()) for name in ("ours-2.jsonl", "theirs-16.jsonl")
    )
    differences = [abs(one["probability"] - other["probability"]) for one, other in zip(ours, theirs, strict=True)]
    print(f"the largest difference of a probability: {max(differences):.1e}")


def measure_memory(folder: Path) -> None:
    run = trained(folder, "memory")
    for count in MEMORY_ROWS:
        runner = with_podtrain(run, texts(folder, count), folder / f"{count}.parquet")
        run_in_turn([runner])
        peaks = " and ".join(f"{peak / 1e6:,.0f}" for peak in sorted(runner.peaks.values())[-2:])
        print(f"{count:,} rows to Parquet: {runner.seconds:.0f} s; the two processes peak at {peaks} MB", flush=True)


if __name__ == "__main__":
    if sys.argv[1:]:
        with_pipeline(*sys.argv[1:])
    else:
        with tempfile.TemporaryDirectory() as scratch:
            measure_speed(Path(scratch))
            measure_memory(Path(scratch))
