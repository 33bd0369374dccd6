"""The time from `submit` to the first step in a pod of the test cluster, beside a script's time to its first step.

Usage: python -m tests.cluster.sandbox python -m benchmarks.first_step_in_pod
"""

import os
import statistics
import time

from benchmarks.speed.contenders import STEP
from benchmarks.speed.first_step import script_for, tiny_experiment
from tests.cluster.harness.bench import Bench, Job, bench_of_environment
from tests.cluster.harness.polling import eventually
from tests.cluster.harness.pretrained import download
from tests.support.shared import shared_path

ROUNDS = 5


def seconds_in_pod(job: Job) -> dict[str, float]:
    """Returns when each stage was seen to end, from the start of the command."""
    started, ends = time.monotonic(), {}
    job.submit().finish()
    ends["submit returns"] = time.monotonic() - started
    pod = job.running_pod(0)
    ends["the pod runs"] = time.monotonic() - started
    eventually(lambda: "step 1/" in job.log(pod), "the first step", pause=0.1)
    ends["first step"] = time.monotonic() - started
    job.bench.podtrain("delete", job.name, "-n", job.bench.namespace).finish()
    eventually(lambda: not job.pods(), "the pod to go")
    return ends


def main(bench: Bench) -> None:
    values, rounds = tiny_experiment(shared_path("data/banking77"), bench.folder, str(download())), []
    for number in range(ROUNDS):
        script = script_for(values)
        script.run_alone()
        ends = seconds_in_pod(bench.job(f"first-step-{number}", values, kind="job"))
        alone = script.times_of(STEP)[0]
        rounds.append(ends | {"the script": alone, "beyond the script": ends["first step"] - alone})
    for name in rounds[0]:
        seconds = [each[name] for each in rounds]
        print(f"{name}: {statistics.median(seconds):.1f} s ({min(seconds):.1f} to {max(seconds):.1f})")


if __name__ == "__main__":
    os.environ["HF_HUB_OFFLINE"] = "1"  # the cluster has no route out
    with bench_of_environment() as opened:
        main(opened)
