"""Without `--procs`, a command takes the GPUs that it can keep busy."""

import json
from pathlib import Path
from unittest import mock

import psutil
import pytest

from launcher.actions.runs import gpus
from launcher.actions.sweeping.runners import LocalRunner
from tests.support.gpu import simulated_gpu
from tests.support.processes import eventually, podtrain, write_experiment
from tests.support.training import folder_of, train_until
from train_entry import load_experiment


@pytest.fixture
def line(tmp_path):
    (table := tmp_path / "line.csv").write_text("x,y\n" + "".join(f"{n / 8},{n / 4}\n" for n in range(32)))
    data = {"train": str(table), "features": "x", "targets": "y"}
    return {"name": "a", "task": "probe", "output": str(tmp_path / "run"), "data": data}


@pytest.fixture
def eight_gpus(monkeypatch):
    monkeypatch.delenv(gpus.VISIBLE_VARIABLE, raising=False)
    monkeypatch.setattr(gpus, "count_gpus", lambda: 8)


@pytest.mark.parametrize("visible", [None, ""])
def test_a_machine_without_gpus_starts_no_process_to_count_them(monkeypatch, tmp_path, visible):
    monkeypatch.setattr(gpus, "_DRIVER_FILES", [tmp_path / "absent" if visible is None else tmp_path])
    monkeypatch.setattr(gpus.os, "environ", {} if visible is None else {gpus.VISIBLE_VARIABLE: visible})
    with mock.patch.object(gpus.subprocess, "run") as run:
        assert gpus.count_gpus() == 0
    run.assert_not_called()


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, 8),
        ({"device": "cuda"}, 8),
        ({"device": "cpu"}, 1),
        ({"device": "cuda:3"}, 1),
        ({"device": {"a": "cuda:0", "b": "cuda:1"}}, 1),
        ({"micro_batches": 4}, 4),
        ({"micro_batches": 16}, 8),
        ({"batch_size": 2}, 2),
        ({"batch_size": 2, "shard": "all"}, 8),
    ],
)
def test_a_run_takes_the_gpus_that_a_step_can_occupy(line, eight_gpus, keys, expected):
    assert gpus.training_processes(load_experiment(line | {"train": keys})) == expected


@pytest.mark.parametrize("exact", [True, False])
def test_a_run_is_held_to_its_stored_micro_batches_until_it_is_overwritten(line, eight_gpus, exact, messages):
    experiment = train_until(line | {"train": {"exact": exact}}, 1).experiment
    assert (gpus.training_processes(experiment), gpus.training_processes(experiment, overwrite=True)) == (1, 8)
    assert messages.text.count("occupy 1 of 8 GPUs. With --procs") == (not exact)


@pytest.mark.parametrize("run", ["format-1/probe", "format-2/release/chats"])
def test_a_run_of_an_earlier_release_goes_on_with_the_processes_that_it_had(line, eight_gpus, run):
    output = Path(__file__).parents[1] / "stored" / run
    assert gpus.training_processes(load_experiment(line, {"output": output})) == folder_of(output).record().processes


@pytest.mark.parametrize(("exact", "expected"), [(True, 2), (False, 8)])
def test_a_new_exact_run_is_held_to_the_micro_batches_of_its_job(line, eight_gpus, exact, expected):
    experiment = load_experiment(line | {"train": {"exact": exact}, "cluster": {"nodes": 2}})
    assert gpus.training_processes(experiment) == expected


@pytest.mark.parametrize(
    ("parallel", "processes", "expected"),
    [(1, None, ["01234567"]), (3, None, ["01", "23", "45"]), (3, 3, ["012", "345"]), (9, None, list("01234567"))],
)
def test_the_shares_of_the_gpus_do_not_overlap(eight_gpus, parallel, processes, expected):
    assert list(map("".join, gpus.gpu_shares(parallel, processes))) == expected


def test_a_trial_takes_the_gpus_that_an_ended_one_has_freed(line, tmp_path, monkeypatch):
    def start(name, device="auto"):
        keys = {"name": name, "output": tmp_path / name, "train.device": device}
        runner.start(experiment := load_experiment(line, keys))
        process = psutil.Process(runner._processes[name].pid)
        return experiment, eventually(process.environ)[gpus.VISIBLE_VARIABLE]  # which is empty during an exec

    (stand_in := tmp_path / "python").write_text("#!/bin/sh\nwhile :; do sleep 0.1; done\n")
    stand_in.chmod(0o755)
    monkeypatch.setattr("sys.executable", str(stand_in))
    monkeypatch.setattr(gpus, "count_gpus", lambda: 4)
    monkeypatch.setenv(gpus.VISIBLE_VARIABLE, "7,5,GPU-a,2")
    runner = LocalRunner(None, parallel=2)
    try:
        (_, first), (second_trial, second) = start("first"), start("second")
        runner.stop(second_trial)
        assert (first, second, start("third")[1]) == ("7,5", "GPU-a,2", "GPU-a,2")
        assert start("placed", "cuda:3")[1] == "7,5,GPU-a,2"
    finally:
        runner.close()


@pytest.mark.long
def test_run_trains_on_each_visible_gpu(line, tmp_path, monkeypatch):
    monkeypatch.setenv(gpus.VISIBLE_VARIABLE, "2,0")
    with simulated_gpu(count=3):
        assert "processes: 2 (cuda, bf16)" in podtrain("run", write_experiment(tmp_path, line)).stderr
    assert json.loads(podtrain("status", tmp_path / "run", "--json").stdout)["precision"] == "bf16"
    assert folder_of(tmp_path / "run").record().processes == 2
