"""The peak memory of each rank at a first start that writes a checkpoint, and at a resume from it.

Usage: python benchmarks/resume_memory.py
"""

import contextlib
import json
import os
import random
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil

FEATURES, HIDDEN, PROCESSES, STEPS = 1000, 24_000, 2, 30


def peaks_of_run(file: Path, steps: int, processes: int = PROCESSES, *settings: str) -> dict[int, float]:
    """Trains to `steps`, and returns each rank's peak resident memory in MB, as the kernel counts it."""
    command = [sys.executable, "-P", "-m", "launcher", "run", str(file), f"--procs={processes}"]
    command += [f"--set={setting}" for setting in (*settings, f"train.max_steps={steps}")]
    peaks: dict[int, float] = {}
    # A forked worker's peak would leave out the libraries that only torchrun has touched.
    environment = os.environ | {"PODTRAIN_FORK": "0"}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=environment) as run:
        while run.poll() is None:
            with contextlib.suppress(psutil.Error, OSError, TypeError):
                for process in psutil.Process(run.pid).children(recursive=True):
                    if rank := process.environ().get("RANK"):
                        status = Path(f"/proc/{process.pid}/status").read_text()
                        peaks[int(rank)] = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
            time.sleep(0.02)
    if run.returncode:
        sys.exit(run.returncode)
    return peaks


def main(folder: Path) -> None:
    names = [f"x{index}" for index in range(FEATURES)]
    rows = [[*names, "y"]] + [[f"{random.random():.4f}" for _ in range(FEATURES + 1)] for _ in range(10)]
    (folder / "data.csv").write_text("\n".join(map(",".join, rows)))
    values = {
        "name": "memory",
        "task": "probe",
        "output": "run",
        "model": {"type": "double_linear", "dim_hidden": HIDDEN},
        "data": {"train": "data.csv", "features": names, "targets": "y"},
        "optimizer": {"lr": 1e-6},
        "validation": {"every_steps": STEPS},
    }
    (folder / "experiment.yaml").write_text(json.dumps(values))
    first, resumed = (peaks_of_run(folder / "experiment.yaml", steps) for steps in (STEPS, 2 * STEPS))
    size = max(file.stat().st_size for file in folder.glob("run/checkpoints/*/*.safetensors"))
    print(f"checkpoint: {size / 1e6:.0f} MB")
    for rank in sorted(first):
        print(f"rank {rank}: first start {first[rank]:.0f} MB, resume {resumed[rank]:.0f} MB")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
