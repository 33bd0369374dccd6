"""The requests that a pod's supervisor makes of the store in a minute. Only the leader's workers add any."""

import time
from pathlib import Path

from benchmarks.membership.faults import ENDLESS
from tests.support.jobs.local_job import LocalJob

_COUNTING = """
from train_entry.storage import location
retry, count = location.retry, open({file!r}, "ab", buffering=0)
location.retry = lambda store, *request: ("/orders" in store.url or count.write(b".")) and retry(store, *request)
"""
_SECONDS = 30


def main(folder: Path) -> None:
    with LocalJob(folder, 3, ENDLESS) as job:

        def start(node: int) -> None:
            job.start(node, prelude=_COUNTING.format(file=str(folder / f"count-{node}")))

        def report(phase: str) -> None:
            files = {node: folder / f"count-{node}" for node in job.pods}
            before = {node: file.stat().st_size for node, file in files.items()}
            time.sleep(_SECONDS)
            for node, file in files.items():
                role = "the leader" if node == job.group().leader.node else "a follower"
                print(f"{phase}, {role}: {(file.stat().st_size - before[node]) * 60 // _SECONDS} requests a minute")

        start(0)
        start(1)
        job.status_saying("0, 1 are ready")
        report("waiting")
        start(2)
        job.training()
        report("training")
