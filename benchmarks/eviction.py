"""The time from the eviction of one of three pods to the job's next step, on the cluster of the tests.

Usage: PATH=$PWD/.tools/bin:$PATH .venv/bin/python -m tests.cluster.sandbox .venv/bin/python -m benchmarks.eviction
"""

import os
import tempfile
import time
from pathlib import Path

from launcher.cluster.client import Kubernetes
from tests.cluster.harness.bench import Bench
from tests.cluster.harness.drill import Drill, numbers
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.settings import Settings
from tests.cluster.harness.stand_in import StandIn


def measure(bench: Bench, kind: str) -> None:
    drill = Drill(bench, kind, numbers(bench.store / "numbers.csv"), kind=kind, nodes=3)
    attempt = drill.training()
    for role, node in (("worker", 2), ("master", 0)):
        pod, started = drill.job.running_pod(node), time.monotonic()
        drill.job.evict(pod)
        drill.job.running_pod(node, replacing=pod)
        replaced = time.monotonic() - started
        drill.joined(attempt)
        joined = time.monotonic() - started
        attempt = drill.training(attempt)
        print(
            f"{kind}, {role}: new pod at {replaced:.1f} s, all joined at {joined:.1f} s, "
            f"next step at {time.monotonic() - started:.1f} s; load average {os.getloadavg()[0]:.1f}",
            flush=True,
        )
    drill.remove()
    eventually(lambda: not drill.job.pods(), "the pods to go")


def main(folder: Path) -> None:
    settings = Settings.from_environment()
    os.environ["KUBECONFIG"] = settings.kubeconfig
    if settings.stand_in:
        StandIn(Kubernetes.connect()).start()
    bench = Bench(settings, folder)
    try:
        for kind in ("job", "pytorchjob"):
            measure(bench, kind)
    except AssertionError:
        print(bench.describe())
        raise
    finally:
        bench.close()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
