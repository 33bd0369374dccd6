"""`submit --overwrite` with a mistake that only a pod can find."""

import json

import pytest

from launcher import submit
from launcher.actions.jobs import control
from tests.cluster.harness.verbs import STAY, job_of, locator
from tests.support.training import fit, outcome_of

pytestmark = pytest.mark.cluster


@pytest.mark.long
def test_a_job_that_cannot_start_removes_nothing_and_resume_keeps_its_flag(bench, tmp_path):
    (table := bench.store / "line.csv").write("x,y\n" + "".join(f"{x},{2 * x}\n" for x in range(16)))
    values = {"task": "probe", "data": {"train": table, "features": ["x"], "targets": "y"}, "train": {"max_steps": 6}}
    job = bench.job("overwritten", values, kind="job")
    fit(job.file, {"output": job.output.url, "cluster": None})
    before, experiment = outcome_of(job.output), job.run.experiment_values()

    ended = submit(job.file, {"train.max_steps": 1, "schedule.warmup_steps": 1}, overwrite=True).wait()
    assert (ended.state, ended.exit_code) == ("failed", 2) and "schedule.warmup_steps" in ended.reason
    assert outcome_of(job.output) | {"state": None} == before | {"state": None}
    assert job.run.experiment_values() == experiment

    resumed = bench.podtrain("resume", job.file, "--set", "train.max_steps=3", "--wait").finish()
    assert "submitted with --overwrite" in resumed.stderr
    rows = [(row["step"], row["split"]) for row in job.run.history()]
    assert rows == [(step, split) for step in (1, 2, 3) for split in ("train", "val")]
    assert job.run.checkpoints.steps() == [3]


def test_deleting_a_job_that_made_no_step_withdraws_its_flag(bench):
    job = job_of(bench, "withdrawn", STAY)
    fit(job.file, {"output": job.output.url, "cluster": None})
    before = outcome_of(job.output)
    submit(job.file, overwrite=True)
    assert job.run.attempts.pending_restart()
    # An image that knows no requests must not take the run for one to resume.
    assert json.loads((job.run.attempts.folder / "reset.json").read())["format"] == 2
    control.delete(locator(bench), job.output.url)
    assert job.run.attempts.pending_restart() is None and outcome_of(job.output) == before
