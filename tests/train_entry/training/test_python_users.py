"""A program gets a job's patience with its store, and advice in Python's terms."""

import errno
import os
import time
from types import SimpleNamespace

import pytest

import launcher
from tests.support.processes import eventually
from tests.support.tasks.troubled_task import line_experiment
from tests.support.training import fit, folder_of, history
from train_entry import InputError, PodtrainError, Trainer
from train_entry.storage import Location, retries, retry_policy
from train_entry.storage.stores.local import LocalStore


@pytest.fixture
def outage(monkeypatch):
    """Has the volume refuse to write files whose path holds a word, for ten minutes of a stand-in clock."""
    clock = SimpleNamespace(now=1.0, word=None, until=None)

    def sleep(seconds):
        clock.now += seconds

    def write(store, pieces, write=LocalStore.write):
        if clock.word and clock.word in store.url:
            clock.until = clock.until or clock.now + 600
            if clock.now < clock.until:
                raise OSError(errno.EIO, os.strerror(errno.EIO))
        write(store, pieces)

    monkeypatch.setattr(retries, "time", SimpleNamespace(monotonic=lambda: clock.now, sleep=sleep))
    monkeypatch.setattr(retry_policy, "seconds", 5.0)
    monkeypatch.setattr(LocalStore, "write", write)
    return clock


@pytest.mark.parametrize("word", ["run.json", "checkpoints/", "model/"])
def test_a_trainer_rides_out_an_outage_and_leaves_other_calls_their_short_wait(tmp_path, outage, word):
    outage.word = word
    fit(values := line_experiment(tmp_path))
    assert outage.now > 600 and folder_of(values["output"]).status().state == "succeeded"
    outage.word, outage.until, started = "other", None, outage.now
    with pytest.raises(PodtrainError, match="Check the disk"):
        Location(str(tmp_path / "other")).write("")
    assert outage.now - started <= 5


def test_an_upload_between_two_calls_rides_out_an_outage(tmp_path, outage, monkeypatch):
    """Ray calls `step` and then does other things, while the checkpoint is still on its way."""
    steps = {"checkpoint": {"every_steps": 2}, "validation": {"every_steps": 2}}
    trainer, has_returned, sleep = Trainer(line_experiment(tmp_path, **steps)), [], retries.time.sleep
    monkeypatch.setattr(retries.time, "sleep", lambda seconds: sleep(seconds) if has_returned else time.sleep(0.01))
    outage.word = "checkpoints/"
    has_returned.append(trainer.step())
    eventually(lambda: folder_of(tmp_path / "run").checkpoints.newest_step() == 2, 20)
    assert trainer.fit().step == len(history(tmp_path / "run")) == 4 and outage.now > 600


def test_advice_names_arguments_and_not_flags(tmp_path):
    fit(values := line_experiment(tmp_path))
    with pytest.raises(InputError, match=r"or start again with overwrite=True\.$"):
        Trainer(values | {"seed": 1})
    with pytest.raises(InputError, match=r"^overwrite=True starts again and from_step goes back\."):
        launcher.submit(values, overwrite=True, from_step=1)
