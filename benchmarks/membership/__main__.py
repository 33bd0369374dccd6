"""Prints the figures of docs/membership.md.

Usage: python -m benchmarks.membership MEASUREMENT [NUMBER]
It needs root, and runs in a network namespace of its own, where `faults` and `soak` cut pods off with nftables.
"""

import argparse
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.membership import faults, regrouping, simulation, soak, steps_kept, store_requests

MEASUREMENTS = {
    "faults": faults.next_step_after_each,
    "torchrun-faults": faults.the_same_for_torchrun,
    "newcomer": faults.pause_for_a_newcomer,
    "steps-kept": steps_kept.of_podtrain,
    "torchrun-steps-kept": steps_kept.of_torchrun,
    "soak": soak.main,
    "regrouping": regrouping.main,
    "simulation": simulation.main,
    "requests": store_requests.main,
}
_IS_ISOLATED = "PODTRAIN_BENCHMARK_NAMESPACE"


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.membership", description=__doc__)
    parser.add_argument("measurement", choices=MEASUREMENTS)
    parser.add_argument("number", type=int, nargs="?", help="The minutes, faults, repeats or histories.")
    arguments = parser.parse_args()
    if _IS_ISOLATED not in os.environ:
        command = ["unshare", "--net", sys.executable, "-m", "benchmarks.membership", *sys.argv[1:]]
        os.execvpe(command[0], command, os.environ | {_IS_ISOLATED: "1"})
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    os.environ["OMP_NUM_THREADS"] = "1"
    with tempfile.TemporaryDirectory() as scratch:
        MEASUREMENTS[arguments.measurement](Path(scratch), *filter(None, [arguments.number]))


if __name__ == "__main__":
    main()
