"""Describes the devices and the libraries that the processes have."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
from collections import Counter

import torch

from train_entry.distributed.determinism import describe_platform
from train_entry.distributed.ranks import Ranks
from train_entry.errors import first_line
from train_entry.selftest.results import Result


def describe_machine(ranks: Ranks, device: torch.device, gpus: int) -> Result:
    """Returns each kind of device in the group, and the versions that this process sees. This is a collective."""
    kinds = Counter(ranks.all_gather_values(describe_platform(device)))
    facts: dict[str, int | float | str] = {
        "processes": ranks.world_size,
        "gpus": gpus,
        "devices": "; ".join(f"{count} on {kind}" for kind, count in kinds.items()),
        "cpus": os.cpu_count() or 1,
        "system": platform.platform(),
        "python": platform.python_version(),
        **{name: importlib.metadata.version(name) for name in ("torch", "transformers", "tokenizers", "numpy")},
        "driver": _driver() if ranks.is_main else "",
    }
    if gpus:
        gpu = torch.cuda.get_device_properties(device)
        facts["gpu"] = f"compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB"
        facts |= {"cuda": str(torch.version.cuda), "nccl": ".".join(map(str, torch.cuda.nccl.version()))}
    else:
        facts["gpu"] = _why_no_gpu()
    where = f"{gpus} GPU{'s' * (gpus > 1)}" if gpus else "CPU"
    return Result(detail=f"{ranks.world_size} process{'es' * (ranks.world_size > 1)} on {where}", figures=facts)


def _why_no_gpu() -> str:
    try:
        torch.cuda.init()
    except (AssertionError, RuntimeError) as error:  # a build without CUDA raises the first
        return f"none: {first_line(error)}"
    return "none"


def _driver() -> str:
    """Returns NVIDIA's driver, which also shows a GPU that this build of torch cannot use."""
    if not shutil.which("nvidia-smi"):
        return "no nvidia-smi"
    command = ["nvidia-smi", "--query-gpu=driver_version,name", "--format=csv,noheader"]
    said = subprocess.run(command, capture_output=True, text=True, check=False)
    return "; ".join(dict.fromkeys((said.stdout or said.stderr).strip().splitlines()))
