"""However a job fails, the values of its Secret reach neither the run folder, a log, a pod's status nor the job."""

import json
import shutil

import pytest

from tests.cluster.harness.bench import SECRET
from tests.support.planted import PLANTED, files_with
from tests.support.tasks import troubled_task

pytestmark = pytest.mark.cluster

EXIT_CODES = {"leak in a crash": 1, "leak in a refusal": 2, "leak while checking": 1}


def test_no_secret_is_kept_or_shown(bench, tmp_path, monkeypatch):
    planted = {"metadata": {"name": "planted"}, "stringData": PLANTED}
    bench.cluster.request("POST", bench.cluster.path(SECRET), planted)
    for name, value in PLANTED.items():
        monkeypatch.setenv(name, value)
    (tmp_path / "code").mkdir()
    shutil.copy(troubled_task.__file__, tmp_path / "code")

    jobs = {}
    for trouble in EXIT_CODES:
        values = troubled_task.line_experiment(tmp_path, trouble)
        values = {key: values[key] for key in ("task", "model", "data", "train")}
        cluster = {"kind": "job", "secrets": ["store", "planted"], "max_failures": 2, "code": str(tmp_path / "code")}
        job = bench.job(trouble.replace(" ", "-"), values, **cluster)
        jobs[trouble] = job, job.submit("--follow")

    for trouble, (job, submit) in jobs.items():
        submit.finish(EXIT_CODES[trouble])
        (pod,) = job.on_cluster.pods()
        message = pod["status"]["containerStatuses"][0]["state"]["terminated"]["message"]
        assert "<PLANTED_SECRET_ACCESS_KEY>" in message
        shown = [json.dumps([pod, job.on_cluster.objects()]), job.log(job.pods()[0]), submit.stderr]
        shown += [bench.podtrain(verb, job.output).finish().stdout for verb in ("status", "logs")]
        assert [text for text in shown if "canary" in text] == []
        assert files_with("canary", job.output) == []
