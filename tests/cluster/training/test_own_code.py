"""A user's own task through `cluster.code`, and a sweep, in real pods."""

import json
import shutil

import pytest

from tests.cluster.harness.polling import eventually
from tests.support.shared import CHECKOUT
from train_entry.runs.folder import RunFolder

pytestmark = pytest.mark.cluster


def test_an_own_task_trains_in_two_pods_from_its_packed_code(bench, prometheus):
    code = shutil.copytree(CHECKOUT / "examples/digits", bench.folder / "code")
    values = {"task": "digits:Digits", "data": {"val_fraction": 0.2}, "validation": {"metric": "accuracy"}}
    job = bench.job(
        "digits", values | {"train": {"epochs": 2}, "optimizer": {"lr": 0.01}}, kind="job", nodes=2, code=str(code)
    )
    job.submit().finish(0)
    shutil.rmtree(code)
    assert job.ending()["type"] == "Complete"
    assert job.run.status().best.value > 0.9
    assert len((job.output / "code").names()) == 1


@pytest.mark.long
def test_a_killed_sweep_adopts_its_jobs_and_repeats_none(bench, prometheus):
    (bench.folder / "line.csv").write_text("x,y\n" + "".join(f"{n / 50},{n / 25}\n" for n in range(50)))
    values = {"task": "probe", "data": {"train": "line.csv", "features": "x", "targets": "y"}}
    values["sweep"] = {"sampler": "grid", "space": {"optimizer.lr": [1e-4, 0.2]}}
    job = bench.job("search", values, kind="job")
    trials = [RunFolder(job.output / f"trials/00{number}") for number in range(2)]
    first = bench.podtrain("sweep", job.file, "--cluster")
    eventually(lambda: (status := trials[1].status()) and status.state == "running", "the second trial")
    first.process.kill()
    first.process.wait()

    second = bench.podtrain("sweep", job.file, "--cluster", "--json")
    second.finish(0)
    assert [(row["trial"], row["state"]) for row in json.loads(second.stdout)] == [(1, "succeeded"), (0, "succeeded")]
    assert [trial.status().attempts for trial in trials] == [1, 1]
