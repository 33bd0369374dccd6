"""Runs the tests that are marked `gpu`. Without a GPU, it runs one CPU case of each such test that has any."""

import os
import sys
from pathlib import Path

import pytest

from benchmarks.gpu_check.device import announce_device

TESTS = Path(__file__).resolve().parents[2] / "tests"


class CpuCases:
    """A pytest plugin that keeps the first unmarked case of each test function that has a marked one."""

    @pytest.hookimpl(tryfirst=True)
    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        marked = {item.function for item in items if item.get_closest_marker("gpu")}
        cases = {}
        for item in items:
            if item.function in marked and not item.get_closest_marker("gpu"):
                cases.setdefault(item.function, item)
        items[:] = cases.values()


def main() -> int:
    # The other files are left alone, since they import libraries that a GPU machine may lack.
    files = [str(file) for file in sorted(TESTS.rglob("test_*.py")) if "mark.gpu" in file.read_text(encoding="utf-8")]
    arguments = [*files, "--quiet", "-rfEs", "--tb=short", "--disable-warnings", "-p", "no:cacheprovider"]
    # The tests load stock models to compare with, and on a GPU those would fetch kernels from the hub.
    os.environ["USE_HUB_KERNELS"] = "NO"
    if announce_device() == "cpu":
        # Compiling for the CPU takes most of a minute, and `make test` does it.
        return pytest.main([*arguments, "-k", "not compil"], [CpuCases()])
    # The tests hold fp32 results to tight tolerances, and cuDNN would round convolutions to TF32.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
    workers = ["--numprocesses=auto", "--maxprocesses=6", "--dist=worksteal"]
    return pytest.main([*arguments, *workers, "-m", "gpu", "--timeout=150", "--durations=3"])


if __name__ == "__main__":
    sys.exit(main())
