"""Counts this machine's GPUs, and decides how many processes a command takes without `--procs`."""

import os
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

from train_entry.config.experiment import Experiment
from train_entry.config.loop import Train
from train_entry.console import log
from train_entry.runs.starting.admission import checkpoint_micro_batches

_DRIVER_FILES = ("/dev/nvidiactl", "/dev/dxg", "/dev/kfd")
"""The device files of NVIDIA's driver, of a GPU under WSL, and of AMD's driver."""
VISIBLE_VARIABLE = "CUDA_VISIBLE_DEVICES"
_PRINT_COUNT = "import torch; print(torch.cuda.device_count() if torch.cuda.is_available() else 0)"


def count_gpus() -> int:
    """Returns the number of GPUs that torch can use. That takes seconds, so torch is asked only if there may be any."""
    if not os.environ.get(VISIBLE_VARIABLE, any(Path(file).exists() for file in _DRIVER_FILES)):
        return 0
    # In another process, since this one supervises the run and would keep torch in memory to its end.
    asked = subprocess.run([sys.executable, "-P", "-c", _PRINT_COUNT], capture_output=True, text=True, check=False)
    return int(asked.stdout.split()[-1]) if asked.returncode == 0 else 0


def takes_all_gpus(device: str | Mapping[str, str] | None) -> bool:
    """Returns whether a value of `train.device` gives each process a GPU of its own, if there are any."""
    return device in (None, "auto", "cuda")


def processes_for(device: str | Mapping[str, str] | None) -> int:
    """Returns a process for each GPU that this value of `train.device` takes, or else one."""
    return max(1, count_gpus()) if takes_all_gpus(device) else 1


def training_processes(experiment: Experiment, overwrite: bool = False) -> int:
    """Returns a process for each GPU, but no more than a step of the run can occupy."""
    train = experiment.train
    processes = processes_for(train.device)
    if processes == 1:
        return 1
    stored = None if overwrite or train.micro_batches else checkpoint_micro_batches(experiment)
    if stored and stored < occupied_processes(train, processes) and not train.exact:
        log.info("This run's micro-batches occupy %d of %d GPUs. With --procs, it takes more.", stored, processes)
    micro_batches = train.micro_batches or stored
    if train.exact:  # its number cannot rise to match the processes
        from train_entry.data.plan import default_micro_batches  # which imports NumPy

        micro_batches = micro_batches or default_micro_batches(experiment, processes)
    return occupied_processes(train, min(processes, micro_batches or processes))


def occupied_processes(train: Train, processes: int) -> int:
    """Returns how many of `processes` a step can give work to."""
    examples = train.batch_size if train.shard == "none" else None  # a process without examples still holds its piece
    return min(filter(None, (processes, train.micro_batches, examples)))


def gpu_shares(count: int, processes: int | None) -> list[list[str]]:
    """Divides the GPUs among `count` runs, which get `processes` each or else equal shares. No two shares overlap.

    There are fewer shares than runs if the GPUs do not suffice, and none without a GPU.
    """
    total = count_gpus()
    listed = os.environ.get(VISIBLE_VARIABLE)
    names = [name.strip() for name in listed.split(",")] if listed else list(map(str, range(total)))
    size = processes or max(1, total // count)
    return [names[start : start + size] for start in range(0, total - size + 1, size)][:count]
