"""The first process of a pod. tests/cluster has it in real ones."""

import pytest

from tests.support.forks import run_module
from train_entry import pod_contract as contract


@pytest.mark.parametrize("command", [["train_entry"], ["train_entry.commands.prediction.pod", "{}"]])
def test_a_pod_of_another_version_says_so_before_it_reads_its_experiment(command, monkeypatch):
    monkeypatch.setenv(contract.VERSION_VARIABLE, "9.9.9")
    monkeypatch.setenv(contract.EXPERIMENT_VARIABLE, "in a form that this version cannot read")
    done = run_module(command[0], command[1:])
    assert done.returncode == 2
    assert f"has podtrain {contract.VERSION}, but podtrain 9.9.9 rendered its job" in done.stderr
