"""However a run fails, no secret of its environment is kept or shown. tests/cluster has the same in real pods."""

import os

import pytest

from tests.support.planted import PLANTED, files_with
from tests.support.processes import as_pod, podtrain, write_experiment
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import fit, folder_of
from train_entry.storage import Location


@pytest.mark.long
def test_a_crash_that_prints_the_environment(tmp_path):
    values = line_experiment(tmp_path, "leak in a crash", cluster={"max_failures": 2})
    done = podtrain("run", write_experiment(tmp_path, values), code=1, env=os.environ | PLANTED)
    assert "<PLANTED_AZURE_STORAGE_KEY>" in done.stderr and "canary" not in done.stderr + done.stdout
    assert files_with("<PLANTED_SECRET_ACCESS_KEY>", Location(values["output"]))
    assert files_with("canary", Location(values["output"])) == []


def test_a_traceback_in_a_pods_first_process(tmp_path):
    said = as_pod(line_experiment(tmp_path, "leak while checking"), 1, **PLANTED)
    assert "<PLANTED_SECRET_ACCESS_KEY>" in said and "canary" not in said


@pytest.mark.parametrize("trouble", ["leak in a crash", "leak in a refusal"])
def test_a_failure_in_a_python_program(tmp_path, monkeypatch, trouble):
    for name, value in PLANTED.items():
        monkeypatch.setenv(name, value)
    values = line_experiment(tmp_path, trouble)
    with pytest.raises(Exception, match="PLANTED"):
        fit(values)
    assert "<PLANTED_AZURE_STORAGE_KEY>" in folder_of(values["output"]).status().reason
    assert files_with("canary", Location(values["output"])) == []
