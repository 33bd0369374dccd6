"""Many seeded histories of faults, through the shipped agreement."""

import sys
from pathlib import Path

from tests.support.jobs.simulation import Violation, World


def main(folder: Path, histories: int = 100_000) -> None:
    violations = groups = 0
    for seed in range(histories):
        try:
            groups += len(World(seed).run().groups)
        except Violation as violation:
            violations += 1
            print(f"seed {seed}: it does not hold that {violation}", flush=True)
    print(f"{histories:,} histories with {groups:,} groups, and {violations} violations.")
    sys.exit(violations > 0)
