"""Kills a two-process run at seeded random moments, and compares its end with an undisturbed run's.

Usage: python benchmarks/soak.py [KILLS]
"""

import contextlib
import csv
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

import psutil

from train_entry.config.document import dump_yaml
from train_entry.runs.folder import RunFolder
from train_entry.storage import Location

STEPS_PER_KILL = 150


def write_experiment(folder: Path, steps: int) -> Path:
    generator = random.Random(0)
    points = [[generator.gauss(0, 1) for _ in range(8)] for _ in range(1000)]
    with (folder / "points.csv").open("w", newline="") as file:
        csv.writer(file).writerows([[*"abcdefgh", "y"], *([*point, point[0] * point[1]] for point in points)])
    experiment = {
        "name": "soak",
        "task": "probe",
        "model": {"type": "double_linear", "dim_hidden": 4096, "dropout": 0.1},
        "data": {"train": "points.csv", "features": list("abcdefgh"), "targets": "y"},
        "train": {"max_steps": steps, "batch_size": 48, "micro_batches": 4},
        "schedule": {"type": "cosine", "warmup_steps": 20},
        # So often that many kills land in a checkpoint, a validation or the export of a model.
        "validation": {"every_steps": 15},
        "checkpoint": {"every_steps": 4, "keep": 2},
        "logging": {"every_steps": 1},
        "cluster": {"max_failures": 1000},
    }
    (folder / "soak.yaml").write_text(dump_yaml(experiment))
    return folder / "soak.yaml"


def start(file: Path, output: Path) -> subprocess.Popen[str]:
    command = [sys.executable, "-m", "launcher", "run", str(file), "--procs", "2", "--set", f"output={output}"]
    return subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)


def wait_for(run: subprocess.Popen[str], start_of_line: str) -> None:
    assert run.stderr is not None
    if not any(line.startswith(start_of_line) for line in run.stderr):
        sys.exit("The run ended before the last kill. Raise STEPS_PER_KILL.")


def end_of(output: Path) -> tuple[object, ...]:
    folder = RunFolder(Location(str(output)))
    checkpoint = folder.checkpoints.newest_whole()
    rows = [{key: value for key, value in row.items() if key != "seconds"} for row in folder.history()]
    return checkpoint and checkpoint.tensors.sha256, rows, (output / "model/model.safetensors").read_bytes()


def main(kills: int, folder: Path) -> None:
    file, generator = write_experiment(folder, STEPS_PER_KILL * kills), random.Random(1)
    done: Counter[str] = Counter()
    run = start(file, folder / "killed")
    for _ in range(kills):
        victim = generator.choice(["everything", "everything", "supervisor", "torchrun", "worker", "worker"])
        wait_for(run, "Plan:")
        time.sleep(generator.uniform(0, 0.5))
        supervisor = psutil.Process(run.pid)
        torchrun = supervisor.children()[0]
        workers = torchrun.children()
        targets = {"supervisor": [supervisor], "torchrun": [torchrun], "worker": [workers[generator.randrange(2)]]}
        for process in targets.get(victim, [*workers, torchrun, supervisor]):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.send_signal(signal.SIGKILL)
        done[victim] += 1
        if victim in ("everything", "supervisor"):
            run.communicate()
            run = start(file, folder / "killed")
    run.communicate()
    start(file, folder / "whole").communicate()
    same = run.returncode == 0 and end_of(folder / "killed") == end_of(folder / "whole")
    print(f"{kills} kills over {STEPS_PER_KILL * kills} steps: {dict(done)}")
    print(f"weights, optimizer state, history and best model are bit-identical: {same}")
    sys.exit(not same)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(int(sys.argv[1]) if len(sys.argv) > 1 else 50, Path(scratch))
