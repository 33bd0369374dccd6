"""Real signals, to a real supervisor, torchrun and workers."""

import os
import re
import signal
import subprocess
import time
from pathlib import Path

import psutil
import pytest
import torch

from tests.support.cases import write_table
from tests.support.processes import PODTRAIN, eventually, on_ranks, podtrain, workers_of, write_experiment
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import fit, folder_of, outcome_of


def has_ended(process):
    try:
        return not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


class Running:
    def __init__(self, file, procs):
        command = [*PODTRAIN, "run", file, "--procs", str(procs)]
        self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE, text=True)
        self.said = ""

    def until(self, pattern):
        for line in self.process.stderr:
            self.said += line
            if match := re.search(pattern, line):
                return match
        pytest.fail(f"no {pattern!r} in:\n{self.said}")

    def until_training(self):
        """Returns a step that has been done."""
        self.until("^Plan: ")
        return int(self.until(r"^step (\d+)/")[1])

    def workers(self):
        return workers_of(self.process.pid)

    def end(self):
        self.said += self.process.stderr.read()
        return self.process.wait()


@pytest.fixture
def start():
    started = []
    yield lambda *arguments: started.append(Running(*arguments)) or started[-1]
    for running in started:
        running.process.kill()
        running.process.wait()


@pytest.fixture
def long_run(make):
    values = make("probe") | {"validation": {"every_steps": 200}, "checkpoint": {"every_steps": 70}}
    values["train"] = {"max_steps": 2400, "batch_size": 8}
    values["logging"] = {"every_steps": 25}
    return values


@pytest.mark.long
def test_every_kind_of_interruption_on_three_processes_leaves_no_trace(long_run, tmp_path, start):
    file, folder = write_experiment(tmp_path, long_run), folder_of(long_run["output"])
    for send, code in [
        (lambda run: run.process.send_signal(signal.SIGTERM), 143),
        (lambda run: run.process.send_signal(signal.SIGINT), 130),
        (lambda run: run.workers()[2].send_signal(signal.SIGTERM), 143),
    ]:
        run = start(file, 3)
        step = run.until_training()
        send(run)
        assert run.end() == code, run.said
        status = folder.status()
        assert status.state == "stopped" and status.step == folder.checkpoints.newest_step() >= step
        assert "Traceback" not in run.said

    run = start(file, 3)
    run.until_training()
    assert "is being written by process" in podtrain("run", file, code=2).stderr
    workers = run.workers()
    run.process.kill()
    eventually(lambda: all(map(has_ended, workers)))

    run = start(file, 3)  # takes over the dead run's claim at once
    run.until_training()
    run.workers()[0].kill()
    run.until("Starting again .*killed, possibly out of memory")
    assert run.end() == 0, run.said

    on_ranks(3, fit, long_run, {"output": str(tmp_path / "whole")})
    assert outcome_of(long_run["output"]) == outcome_of(tmp_path / "whole")
    assert folder.status().attempts == 6


def test_a_frozen_rank_is_noticed_and_no_step_is_lost(long_run, tmp_path, start):
    long_run["checkpoint"] = {}
    run = start(write_experiment(tmp_path, long_run), 2)
    step = run.until_training()
    run.workers()[1].suspend()
    run.until("Starting again .*rank 1 was frozen")
    assert int(run.until(r"Resuming from step (\d+)")[1]) >= step


def test_a_killed_torchrun_is_started_again(long_run, tmp_path, start):
    run = start(write_experiment(tmp_path, long_run), 1)
    run.until_training()
    (worker,) = run.workers()
    supervisor = psutil.Process(run.process.pid)
    supervisor.suspend()  # so that the worker has time to end by itself
    worker.parent().kill()
    time.sleep(2)
    supervisor.resume()
    run.until_training()


def test_torchrun_does_not_outlive_a_supervisor_that_is_killed_after_the_workers_have_ended(long_run, tmp_path, start):
    run = start(write_experiment(tmp_path, long_run), 1)
    run.until_training()
    (worker,), supervisor = run.workers(), psutil.Process(run.process.pid)
    torchrun = worker.parent()
    supervisor.suspend()
    worker.terminate()
    eventually(lambda: has_ended(worker))
    supervisor.kill()
    eventually(lambda: has_ended(torchrun), seconds=20)


@pytest.mark.long
def test_workers_are_not_forked_for_an_experiment_that_asks_for_gpus(long_run, tmp_path, start):
    """A forked worker could not say why a GPU does not work."""
    run = start(write_experiment(tmp_path, long_run | {"cluster": {"gpus": 1}}), 1)
    run.until_training()
    assert "train_entry.commands.worker" in run.workers()[0].cmdline()


@pytest.mark.long
def test_a_run_that_dies_every_time_gives_up_and_says_why(long_run, tmp_path, start):
    run = start(write_experiment(tmp_path, long_run | {"checkpoint": {}, "cluster": {"max_failures": 2}}), 1)
    for _ in range(2):
        run.until_training()
        run.workers()[0].kill()
    assert run.end() == 1
    status = folder_of(long_run["output"]).status()
    assert (status.state, status.attempts) == ("failed", 2)
    assert re.match("Gave up after 2 attempts.*killed, possibly out of memory", status.reason)


def test_a_hang_is_noticed(tmp_path, start):
    values = line_experiment(tmp_path, "hang while loading", cluster={"max_failures": 1, "stall_seconds": 15})
    run = start(write_experiment(tmp_path, values), 1)
    assert run.end() == 1
    assert "no progress for 15 s" in run.said


def test_sigterm_during_the_checks_leaves_no_process_and_no_temporary_folder(long_run, tmp_path, start):
    run = start(write_experiment(tmp_path, long_run), 2)
    (torchrun,) = eventually(lambda: psutil.Process(run.process.pid).children())
    folder = Path(eventually(lambda: "train_entry.commands.torchrun" in (words := torchrun.cmdline()) and words)[-2])
    run.process.terminate()
    assert run.end() == 143
    assert not torchrun.is_running() and not folder.exists()


def test_sigterm_during_start_up_stops_without_a_failure(long_run, tmp_path, start):
    run = start(write_experiment(tmp_path, long_run), 2)
    eventually(lambda: folder_of(long_run["output"]).status())
    run.process.terminate()
    assert run.end() == 143
    assert "Plan:" not in run.said and folder_of(long_run["output"]).status().state == "stopped"


@pytest.mark.long
def test_sigterm_during_embedding_does_not_wait_for_its_end_and_keeps_the_finished_shards(long_run, tmp_path, start):
    def shards():
        return {file: file.stat().st_ino for file in (tmp_path / "run/cache").glob("*/*.safetensors")}

    write_table(Path(long_run["data"]["train"]), 60_000, 1)
    run = start(write_experiment(tmp_path, long_run), 1)
    run.until("^Embedding 60,000 texts")
    eventually(lambda: len(shards()) > 20)
    run.process.terminate()
    assert run.end() == 143
    folder = folder_of(long_run["output"])
    assert folder.status().state == "stopped" and "Plan:" not in run.said
    finished = shards()
    start(write_experiment(tmp_path, long_run), 2).until_training()
    assert finished.items() < shards().items()


def test_sigterm_during_validation_keeps_the_steps_and_does_not_wait_for_its_end(long_run, tmp_path, start):
    del long_run["model"]["language_model"], long_run["data"]["text"]
    long_run["data"] |= {"features": "size", "val": write_table(tmp_path / "long.csv", 40_000, 2)}
    long_run["validation"] = {"every_steps": 25, "batch_size": 1}
    run = start(write_experiment(tmp_path, long_run), 2)
    assert run.until_training() == 25
    run.process.terminate()
    assert run.end() == 143
    folder = folder_of(long_run["output"])
    manifest = folder.checkpoints.newest_whole()
    assert manifest.step == 25 and manifest.state["progress"]["validation_due"]
    assert folder.status().state == "stopped" and not any(row["split"] == "val" for row in folder.history())


def test_a_loss_that_is_not_finite_stops_all_ranks_once_and_keeps_the_last_checkpoint(make, tmp_path):
    values = make("probe") | {"optimizer": {"type": "sgd", "lr": 1e4}, "schedule": {}, "checkpoint": {"every_steps": 1}}
    values["train"] = {"max_steps": 50, "batch_size": 8}
    values["validation"] = {"every_steps": 50}
    said = podtrain("run", write_experiment(tmp_path, values), "--procs", 2, code=1).stderr
    step = int(re.search(r"not finite at step (\d+)", said)[1])
    assert said.count("not finite") == 1 and "Traceback" not in said
    folder = folder_of(values["output"])
    assert (folder.status().state, folder.status().attempts) == ("failed", 1)
    assert folder.checkpoints.newest_whole().step == step - 1
    assert "not finite" in Path(values["output"], "status.json").read_text()


@pytest.mark.long
def test_loading_that_outlasts_the_stall_limit_is_no_hang(tmp_path):
    values = line_experiment(tmp_path, "load slowly", 9, cluster={"max_failures": 1, "stall_seconds": 6})
    podtrain("run", write_experiment(tmp_path, values))
    assert folder_of(values["output"]).status().attempts == 1


def test_workers_that_are_forked_and_workers_that_are_started_train_alike(make, tmp_path, start, monkeypatch):
    """Beside a GPU, they are always started."""
    values = make("probe") | {"logging": {"every_steps": 1}, "train": {"max_steps": 300, "batch_size": 8}}
    for setting in ("1", "0"):
        monkeypatch.setenv("PODTRAIN_FORK", setting)
        run = start(write_experiment(tmp_path, values | {"output": str(tmp_path / setting)}), 2)
        run.until_training()
        is_forked = setting == "1" and not torch.cuda.is_available()
        assert [worker.cmdline() == worker.parent().cmdline() for worker in run.workers()] == [is_forked] * 2
        assert run.end() == 0, run.said
    assert outcome_of(tmp_path / "1") == outcome_of(tmp_path / "0")


STAND_IN_WANDB = """
from pathlib import Path
from unittest import mock

from tests.support.training import folder_of


def finish():
    Path({seen!r}).write_text(str(folder_of({output!r}).checkpoints.to_resume().newest_step()))


def init(**settings):
    return mock.MagicMock(finish=finish)


Settings = mock.MagicMock()
"""


@pytest.mark.long
def test_a_stop_stores_its_checkpoint_before_it_waits_for_a_tracker(make, tmp_path, start, monkeypatch):
    values = make("probe") | {"train": {"max_steps": 10**6, "batch_size": 8}, "validation": {"every_steps": 10**6}}
    values["logging"] = {"every_steps": 25, "wandb": {}}
    seen, modules = tmp_path / "step at finish", tmp_path / "modules"
    modules.mkdir()
    (modules / "wandb.py").write_text(STAND_IN_WANDB.format(seen=str(seen), output=str(values["output"])))
    monkeypatch.setenv("PYTHONPATH", f"{modules}{os.pathsep}{Path(__file__).parents[2]}")
    run = start(write_experiment(tmp_path, values), 1)
    step = run.until_training()
    run.process.send_signal(signal.SIGTERM)
    assert run.end() == 143
    assert int(seen.read_text()) == folder_of(values["output"]).checkpoints.to_resume().newest_step() >= step
