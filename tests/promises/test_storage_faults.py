"""Faults of the store. These run on a local folder here, and on S3, GCS and Azure from tests/cluster."""

import contextlib
import errno
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from safetensors.numpy import load

from tests.support.processes import eventually
from tests.support.training import (
    checkpoint_tensors,
    fit,
    folder_of,
    history,
    outcome_of,
    stop_at,
    tensors_in,
    train_until,
    weights_of,
)
from train_entry import InputError, Trainer, load_experiment
from train_entry.errors import StorageError, Superseded
from train_entry.runs import claim
from train_entry.runs.attempts import Attempts, Owner
from train_entry.runs.groups import Groups
from train_entry.storage import Location


@pytest.fixture
def root(tmp_path):
    return Location(str(tmp_path / "store"))


@pytest.fixture
def values(make, root, tmp_path):
    values = make("probe") | {"output": str(root / "run"), "checkpoint": {"every_steps": 3}}
    values["data"]["cache"] = str(tmp_path / "cache")
    return values


@pytest.fixture
def whole(values, tmp_path):
    fit(values, {"output": tmp_path / "whole"})
    return outcome_of(tmp_path / "whole")


def before_each_write(monkeypatch, action):
    """Calls `action` before each background write of a checkpoint, a model or metrics."""
    write = Location.write_chunks

    def intercepted(location, pieces):
        is_status = location.name == "status.json" or location.parent.name == "attempts"
        if threading.current_thread() is not threading.main_thread() and not is_status:
            action(location)
        write(location, pieces)

    monkeypatch.setattr(Location, "write_chunks", intercepted)


def tensors_file(folder, step):
    return folder.checkpoints.at(step) / folder.checkpoints.committed()[step].tensors.name


def test_a_failure_at_each_write_leaves_a_whole_checkpoint_and_a_loadable_model(values, whole, root, monkeypatch):
    written = []

    def fail_in_turn(location):
        written.append(location)
        if len(written) == failing:
            raise StorageError("the store broke")

    before_each_write(monkeypatch, fail_in_turn)
    for turn in range(1, 20):
        failing, folder = 0, folder_of(output := root / f"run{turn}")
        stop_at(values, 4, {"output": output, "checkpoint.every_steps": 6})
        failing = len(written) + turn
        with pytest.raises(StorageError):
            fit(values, {"output": output, "checkpoint.every_steps": 6})
        failed = written[failing - 1]
        assert folder.checkpoints.newest_whole().step == 4
        assert load((output / "model/model.safetensors").read())
        fit(values, {"output": output})
        assert outcome_of(output) == whole
        if failed.name == "manifest.json":
            break
    assert failed == folder.checkpoints.at(6) / "manifest.json" and turn > 6


@pytest.mark.parametrize("target", ["tensors", "manifest"])
@pytest.mark.parametrize("damage", ["truncated", "flipped"])
def test_a_damaged_checkpoint_falls_back_with_a_warning(values, whole, messages, target, damage):
    stop_at(values, 7)
    folder = folder_of(values["output"])
    file = tensors_file(folder, 7) if target == "tensors" else folder.checkpoints.at(7) / "manifest.json"
    content = bytearray(file.read())
    content[content.find(b'"examples": ') + 12 if target == "manifest" else -1] ^= 1
    file.write(bytes(content) if damage == "flipped" else file.read()[:-10])
    fit(values)
    assert "step-00000007 is damaged" in messages.text and "Resuming from step 6" in messages.text
    assert outcome_of(values["output"]) == whole


def test_with_no_whole_checkpoint_it_refuses_to_start_over(values):
    stop_at(values, 4)
    folder = folder_of(values["output"])
    for step in (3, 4):
        tensors_file(folder, step).write(b"")
    before = history(values["output"])
    with pytest.raises(InputError, match=r"No whole checkpoint.*overwrite=True"):
        fit(values)
    assert history(values["output"]) == before and folder.checkpoints.steps() == [3, 4]


def test_training_goes_on_during_an_upload_which_holds_its_own_steps_weights(values, monkeypatch):
    values |= {"checkpoint": {"every_steps": 3, "keep": 1}, "validation": {"every_steps": 1}}
    values["validation"]["mode"] = "max"  # so that no new best has to wait behind the upload
    stop_at(values, 2)
    blocked, released = threading.Event(), threading.Event()
    before_each_write(
        monkeypatch, lambda at: at.name.endswith("state.safetensors") and (blocked.set(), released.wait())
    )
    trainer, folder = Trainer(load_experiment(values)), folder_of(values["output"])
    try:
        while trainer.step().step < 3:
            pass
        at_three = weights_of(trainer.model)
        assert blocked.wait(60) and trainer.step().step == 4
        assert list(folder.checkpoints.committed()) == [2]
    finally:
        released.set()
    eventually(lambda: list(folder.checkpoints.committed()) == [3])
    stored = checkpoint_tensors(values["output"])
    np.testing.assert_equal({name: stored[f"model/{name}"] for name in at_three}, at_three)
    trainer.close()


def test_retention_and_overwrite_remove_only_the_runs_own_files(values, root):
    values |= {"checkpoint": {"every_steps": 1, "keep": 1}, "validation": {"every_steps": 1, "mode": "max"}}
    stop_at(values, 2)
    folder = folder_of(values["output"])
    names = ["notes.txt", "checkpoints/step-00000002/mine.bin", "checkpoints/x/manifest.json", "model/card.md"]
    names += ["best/mine", "metrics/plot.png", "logs/mine.log"]
    theirs = [folder.root / name for name in names] + [root / "run-b/checkpoints/step-00000001/manifest.json"]
    for file in theirs:
        file.write("mine")
    fit(values)
    assert list(folder.checkpoints.committed()) == [9]
    assert folder.models.current().step == 1 and folder.models.is_whole(folder.models.current())
    folder.overwrite(Owner.this_process())
    assert not folder.has_results() and not folder.history() and not (folder.root / "model/model.safetensors").exists()
    assert [file.read() for file in theirs] == [b"mine"] * len(theirs)


def test_a_damaged_model_folder_is_repaired(values, whole, tmp_path):
    fit(values)
    folder = folder_of(values["output"])
    (folder.root / "model/model.safetensors").write(b"torn")
    folder.models.fetch(Location(str(tmp_path / "download")))
    assert tensors_in((tmp_path / "download/model.safetensors").read_bytes()) == whole["best model"]
    fit(values)
    assert outcome_of(values["output"]) == whole


FREEZES = [
    pytest.param(
        checks, overwritten, marks=() if (checks, overwritten) in [(1, True), (3, False)] else pytest.mark.long
    )
    for checks in (1, 2, 3, 4)
    for overwritten in (False, True)
]


@pytest.mark.parametrize(("checks", "overwritten"), FREEZES)
def test_an_old_pod_that_wakes_up_cannot_undo_newer_work(values, tmp_path, monkeypatch, checks, overwritten):
    """It freezes just after one of its checks that it is the newest, so all that follows that check still lands.

    The four checks come before it publishes a model, writes a checkpoint, commits that, and removes older ones.
    """
    monkeypatch.setattr(claim, "REFRESH_SECONDS", 3600)
    values["checkpoint"]["keep"] = 1
    old, folder = Trainer(load_experiment(values)), folder_of(values["output"])
    old.step()
    old.checkpoint()
    (old_id,), check, passed = folder.attempts.ids(), Attempts.check_current, []
    frozen, woken = threading.Event(), threading.Event()

    def check_and_freeze(attempts, attempt_id):
        check(attempts, attempt_id)
        if attempt_id == old_id:
            passed.append(attempt_id)
            if len(passed) == checks:
                frozen.set()
                woken.wait()

    monkeypatch.setattr(Attempts, "check_current", check_and_freeze)
    try:
        old.step()
        assert frozen.wait(60)
        if overwritten:
            folder.overwrite(Owner.this_process())
        fit(values, {"optimizer.lr": 0.03} if overwritten else {"train.epochs": 4})
        expected = outcome_of(values["output"])
    finally:
        woken.set()
    with contextlib.suppress(Superseded):
        old.close()

    folder.models.fetch(Location(str(tmp_path / "download")))
    assert tensors_in((tmp_path / "download/model.safetensors").read_bytes()) == expected["best model"]
    assert folder.checkpoints.newest_whole().attempt != old_id
    folder.models.repair(folder.models.current())
    assert outcome_of(values["output"]) == expected


def test_an_old_pod_learns_that_it_was_replaced(values, whole):
    old = Trainer(load_experiment(values))
    fit(values)
    with pytest.raises(Superseded):
        old.fit()
    assert outcome_of(values["output"]) == whole


def test_of_writers_that_race_to_create_a_file_one_wins(root):
    file = root / "race/group.json"

    def race(number):
        file.create(b"%d" % number)
        return eventually(file.read_if_present, 10)  # the stand-in for GCS refuses the others before it has the file

    with ThreadPoolExecutor(6) as pool:
        assert len(set(pool.map(race, range(6)))) == 1
    assert Groups(root / "race").has_exclusive_create() and Groups(root / "race").has_exclusive_create()


def test_a_listing_shows_what_another_client_wrote(root):
    import fsspec

    (root / "a").write("")
    assert root.names() == ["a"]
    fsspec.core.url_to_fs(root.url, skip_instance_cache=True)[0].pipe_file(f"{root}/b", b"b")
    assert root.names() == ["a", "b"]


def test_a_write_that_fails_half_way_publishes_nothing(root):
    def pieces():
        yield b"x" * 20_000_000
        raise InputError("the source broke")

    (root / "file").write("old")
    with pytest.raises(InputError):
        (root / "file").write_chunks(pieces)
    assert root.names() == ["file"] and (root / "file").read() == b"old"


def test_a_pattern_matches_as_in_a_shell(root):
    names = ["a.csv", "a/1.csv", "a/b/2.csv", "a/b/c/3.txt", "ab/4.csv", "b.csv/5.csv", "set [1].csv"]
    for name in names:
        (root / name).write(name)
    expected = {
        "*.csv": ["a.csv", "set [1].csv"],
        "a*/?.csv": ["a/1.csv", "ab/4.csv"],
        "*/[!1].csv": ["ab/4.csv", "b.csv/5.csv"],
        "*/b/2.csv": ["a/b/2.csv"],
        "a/**/*.csv": ["a/1.csv", "a/b/2.csv"],
        "**": names,
        "set [1].csv": ["set [1].csv"],
        "absent/*": [],
        "a.csv/*": [],
    }
    assert {pattern: [file.read().decode() for file in (root / pattern).glob()] for pattern in expected} == expected


@pytest.mark.parametrize("name", ["study[1]", "study?", "study*", "study#"])
def test_the_folder_of_an_experiment_is_no_pattern(root, name):
    for folder in (name, "study1"):
        (root / folder / "part-0.csv").write(folder)
    (root / name / "experiment.yaml").write(
        "name: study\ntask: probe\nmodel: {type: single_linear}\ntrain: {epochs: 1}\n"
        "data: {train: part-*.csv, features: [a], targets: y}"
    )
    experiment = load_experiment(root / name / "experiment.yaml")
    for loaded in (experiment, load_experiment(experiment.to_dict())):
        [file] = loaded.data.train.glob()
        assert file.read() == name.encode()
    file.remove()
    assert (root / "study1").names() == ["part-0.csv"] and (root / name).names() == ["experiment.yaml"]


def test_the_version_changes_with_the_content_alone(root):
    (file := root / "file").write("one")
    first = file.version()
    assert file.read() == b"one" and file.version() == first
    file.write("two")
    assert file.version() != first


def test_a_full_disk_gives_a_clear_error_and_loses_nothing(make, monkeypatch):
    """With a stand-in for the kernel's refusal. tests/cluster fills a real file system."""
    values = make("probe")
    train_until(values, 2)
    trainer = Trainer(load_experiment(values))

    def full(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(StorageError, match="the disk is full"):
        trainer.fit()
    assert folder_of(values["output"]).checkpoints.newest_whole().step == 2


def test_a_run_resumes_from_a_url(make, messages):
    values = make("probe") | {"output": "memory://bucket/resumed"}
    stop_at(values, 4)
    fit(values)
    assert "Resuming from step 4" in messages.text and len(history(values["output"], "train")) == 9
