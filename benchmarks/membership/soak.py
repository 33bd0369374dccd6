"""Seeded faults of all kinds on an exact run, which must end with the bits of an undisturbed run on one process."""

import contextlib
import random
import sys
import time
from collections import Counter
from pathlib import Path

from benchmarks.membership.faults import IsolatedJob, suffering
from tests.support.processes import eventually
from tests.support.training import outcome_of

NODES, STEPS_FOR_A_FAULT = 4, 16
FAULTS = ["eviction", "SIGKILL", "freeze", "split", "worker killed"]


def main(folder: Path, count: int = 200) -> None:
    """Faults strike one or two nodes, at any moment: also while others load, join or wait below the minimum."""
    generator, seen = random.Random(0), Counter[str]()
    values = {"train": {"max_steps": count * STEPS_FOR_A_FAULT}}
    with IsolatedJob(folder, NODES, values, step_seconds=0.4, min_nodes=2, max_failures=1000) as job:
        job.start()
        job.training()
        while seen.total() < count:
            with contextlib.ExitStack() as faults:
                for node in generator.sample(range(NODES), min(count - seen.total(), generator.choice([1, 2, 2]))):
                    fault = generator.choice(FAULTS)
                    seen[fault] += 1
                    time.sleep(generator.uniform(0, 1))
                    if fault == "worker killed":
                        for worker in job.pods[node].workers():
                            worker.kill()
                    else:
                        faults.enter_context(suffering(job, fault, node))
                time.sleep(generator.choice([0, 1, 3, 13]))
            step = job.step()
            eventually(lambda step=step: job.step() > step + 1, 300)
            print(f"{seen.total()} faults, step {job.step()}, group {job.group().number}", file=sys.stderr, flush=True)
        job.finish()
        sizes = Counter(row["processes"] for row in job.run.history() if row["split"] == "train")
        is_identical = outcome_of(job.run.root) == job.undisturbed()
    print(f"{dict(seen)}; {job.group().number} groups; steps by process count: {dict(sorted(sizes.items()))}")
    print("Bit-identical to the undisturbed run." if is_identical else "DIFFERS from the undisturbed run.")
    sys.exit(not is_identical)
