"""Runs `podtrain selftest`, the tests that are marked `gpu`, and podtrain's speed beside its peers'."""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.gpu_check.runner import Step, run_steps

CHECKOUT = Path(__file__).resolve().parents[2]
TOTAL_SECONDS = 560
"""Leaves time within ten minutes to install the extra packages, and to stop a step that hangs."""


SECONDS = {"libraries": 30, "selftest": 240, "marked_tests": 210, "speed": 300}
"""The steps in their order, with their time limits. Each prints what it found, and fails if that is wrong."""


def main() -> None:
    names = list(SECONDS)
    parser = argparse.ArgumentParser("python -m benchmarks.gpu_check", description=__doc__)
    parser.add_argument("steps", nargs="*", help=f"By default all: {', '.join(names)}.")
    parser.add_argument("--report", type=Path, default=CHECKOUT / "runs/gpu-check.md", help="The file to write.")
    parser.add_argument("--packages", type=Path, help="A folder of wheels or packages, which override this Python's.")
    arguments = parser.parse_args()
    if unknown := set(arguments.steps) - set(names):
        parser.error(f"there is no step {min(unknown)}. Choose from {', '.join(names)}")
    if arguments.packages and not arguments.packages.is_dir():
        parser.error(f"--packages: {arguments.packages} is not a folder")

    chosen = [_step(name, arguments.report) for name in names if name in (arguments.steps or names)]
    with tempfile.TemporaryDirectory(prefix="gpu-check-", ignore_cleanup_errors=True) as scratch:
        folders = [CHECKOUT, *(_package_folders(arguments.packages, Path(scratch)) if arguments.packages else [])]
        environment = _environment(folders, scratch)
        passed = run_steps(chosen, arguments.report, TOTAL_SECONDS, environment)
    sys.exit(0 if passed else 1)


def _step(name: str, report: Path) -> Step:
    if name == "selftest":
        own_report = report.absolute().with_stem(f"{report.stem}-selftest")
        return Step(name, [sys.executable, "-m", "launcher", "selftest", f"--report={own_report}"], SECONDS[name])
    # Hugging Face Trainer and `podtrain run` would use every GPU that they see.
    one_gpu = f"CUDA_VISIBLE_DEVICES={os.environ.get('CUDA_VISIBLE_DEVICES', '0').split(',')[0]}"
    return Step(name, ["env", one_gpu, sys.executable, "-m", f"{__package__}.{name}"], SECONDS[name])


def _package_folders(given: Path, scratch: Path) -> list[Path]:
    """Installs the wheels in `given` under `scratch`, and returns the folders to import from."""
    if wheels := sorted(given.glob("*.whl")):
        install = [sys.executable, "-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--no-compile"]
        install += ["--disable-pip-version-check", "--root-user-action=ignore"]
        if subprocess.run([*install, "--target", scratch / "packages", *wheels], check=False).returncode:
            sys.exit(f"--packages: pip could not install the wheels in {given}. Each must suit this Python.")
    return [scratch / "packages", given.resolve()]


def _environment(import_folders: list[Path], scratch: str) -> dict[str, str]:
    path = [*map(str, import_folders), os.environ.get("PYTHONPATH")]
    return os.environ | {
        "PYTHONPATH": os.pathsep.join(filter(None, path)),
        "TMPDIR": scratch,
        # A GPU needs no more, and threads that wait for each other make a tiny model crawl on a busy CPU.
        "OMP_NUM_THREADS": "1",
        # A machine with no network may have no other interface, and a host name that does not resolve.
        "GLOO_SOCKET_IFNAME": "lo",
        "NCCL_SOCKET_IFNAME": "lo",
        "AWS_EC2_METADATA_DISABLED": "true",
        "HF_HUB_OFFLINE": "1",
        "HF_HUB_DISABLE_TELEMETRY": "1",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }


if __name__ == "__main__":
    main()
