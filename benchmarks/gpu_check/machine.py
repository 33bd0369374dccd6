"""Records the machine and its libraries. It comes first, since it explains most failures of the other steps."""

import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import torch

from benchmarks.gpu_check.device import announce_device
from train_entry.pod_contract import VERSION

LIBRARIES = ["torch", "transformers", "tokenizers", "huggingface-hub", "accelerate", "numpy", "pydantic", "rapidfuzz"]
LIBRARIES += ["pytest", "pytest-timeout", "pytest-xdist", "hypothesis", "scikit-learn"]


def main() -> None:
    if announce_device() == "cuda":
        _describe_gpu()
    else:
        try:
            torch.cuda.init()
        except (AssertionError, RuntimeError) as error:
            print(f"torch's reason: {error}")
    headers = Path(sysconfig.get_path("include"), "Python.h")
    print(f"podtrain {VERSION}, Python {platform.python_version()}, {os.cpu_count()} CPUs.")
    print(f"C compiler: {shutil.which('gcc') or 'missing'}. Headers: {headers if headers.exists() else 'missing'}.")
    versions = {name: _version(name) for name in LIBRARIES}
    print(", ".join(f"{name} {version}" for name, version in versions.items() if version))
    if missing := [name for name, version in versions.items() if not version]:
        sys.exit(f"This Python lacks {', '.join(missing)}. Put their wheels in a folder, and name it in --packages.")


def _version(name: str) -> str | None:
    try:
        return importlib.metadata.version(name)
    except importlib.metadata.PackageNotFoundError:
        return None


def _describe_gpu() -> None:
    gpu = torch.cuda.get_device_properties(0)
    print(f"Compute capability {gpu.major}.{gpu.minor}, {gpu.total_memory / 2**30:.0f} GiB.")
    print(f"CUDA {torch.version.cuda}, NCCL {'.'.join(map(str, torch.cuda.nccl.version()))}.")
    if shutil.which("nvidia-smi"):
        subprocess.run(["nvidia-smi", "--query-gpu=driver_version,memory.used", "--format=csv"], check=False)
    assert torch.ones(3, device="cuda").sum().item() == 3


if __name__ == "__main__":
    main()
