"""`--overwrite` and `--from-step` in a job of several pods. The two records that `submit` stores stand in for it."""

import pytest

from tests.support.jobs.local_job import LocalJob
from tests.support.training import fit, history
from train_entry.runs.attempts import Owner
from train_entry.runs.starting.restarts import request_restart
from train_entry.runs.status import JobReference

pytestmark = pytest.mark.long

JOB = JobReference(kind="job", namespace="", name="drill")


@pytest.mark.parametrize(("from_step", "shard"), [(None, "none"), (4, "all")])
def test_the_pods_replace_the_earlier_results_and_stay_in_their_job(tmp_path, from_step, shard):
    values = {"train": {"max_steps": 12, "shard": shard}, "checkpoint": {"every_steps": 4, "keep": 9}}
    with LocalJob(tmp_path, 2, values, max_failures=1) as job:
        fit(job.values, {} if from_step else {"seed": 99, "train.max_steps": 16})
        request_restart(job.run, Owner.this_process(JOB), from_step is None, from_step)
        job.run.mark_submitted(job.values, JOB)
        job.start()
        assert [pod.exit_code() for pod in job.started] == [0, 0]
        assert job.printed_steps() == list(range((from_step or 0) + 1, 13))
        is_earlier = {step: each.attempt < "00002" for step, each in job.run.checkpoints.committed().items()}
        assert is_earlier == {4: bool(from_step), 8: False, 12: False}
        expected = [row["loss"] for row in job.undisturbed()["history"]]
        assert [row["loss"] for row in history(job.run.root)] == pytest.approx(expected, rel=1e-4)
