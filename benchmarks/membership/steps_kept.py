"""The steps that 8 members keep when one is killed and replaced each minute, against an undisturbed job's."""

import time
from pathlib import Path

from benchmarks.membership.faults import ENDLESS
from benchmarks.membership.torchrun_job import TorchrunJob
from tests.support.jobs.local_job import LocalJob
from tests.support.processes import eventually

MEMBERS, STEP_SECONDS, UNDISTURBED_SECONDS = 8, 0.5, 60


def of_podtrain(folder: Path, minutes: int = 20) -> None:
    """Every node is killed in its turn, the leader too."""
    _measure(LocalJob(folder, MEMBERS, ENDLESS, STEP_SECONDS, min_nodes=6), range(MEMBERS), minutes)


def of_torchrun(folder: Path, minutes: int = 20) -> None:
    """Node 0 is spared, since the rendezvous would die with it."""
    _measure(TorchrunJob(folder, MEMBERS, ENDLESS, STEP_SECONDS, min_nodes=6), range(1, MEMBERS), minutes)


def _measure(job: LocalJob, victims: range, minutes: int) -> None:
    with job:
        job.start()
        eventually(lambda: job.latest_size() == MEMBERS, 600)
        first = job.step()
        time.sleep(UNDISTURBED_SECONDS)
        undisturbed_rate = (job.step() - first) / UNDISTURBED_SECONDS
        first, started = job.step(), time.monotonic()
        for minute in range(1, minutes + 1):
            node = victims[(minute - 1) % len(victims)]
            job.pods[node].kill()
            job.start(node)
            time.sleep(started + 60 * minute - time.monotonic())
            kept, expected = job.step() - first, undisturbed_rate * 60 * minute
            print(f"minute {minute}: {kept} steps of {expected:.0f}, or {kept / expected:.1%}", flush=True)
