"""A sweep ranks only trials that had the same inputs, and takes each trial's state from its run folder."""

import contextlib
import csv
import errno
import io
import json
import shutil
from typing import get_args
from unittest import mock

import pytest

from launcher.actions.sweeping.sweep import Sweeper
from launcher.cli.results import TableFormat, compare
from launcher.cli.sweep import sweep
from tests.support.processes import write_experiment
from tests.support.sweeps import InProcess
from tests.support.training import fit, folder_of
from train_entry import InputError, load_experiment
from train_entry.runs import old_records
from train_entry.runs.starting import identity
from train_entry.storage import Location
from train_entry.storage.stores.local import LocalStore

RATES = {"sampler": "grid", "space": {"optimizer.lr": [0.001, 0.2]}}


def write_line(file, slope=2):
    file.write_text("x,y\n" + "".join(f"{n / 16},{slope * n / 16}\n" for n in range(16)))


class Study:
    """A sweep of probes on a line, whose trials train in this process."""

    def __init__(self, folder, capsys):
        self.folder, self.output, self._capsys = folder, folder / "run", capsys
        for name in ("train", "val", "test", "small"):
            write_line(folder / f"{name}.csv")

    def write(self, keys):
        data = {name: f"{name}.csv" for name in ("train", "val", "test")} | {"features": "x", "targets": "y"}
        values = {"name": "line", "task": "probe", "output": "run", "data": data, "sweep": keys}
        return write_experiment(self.folder, values | {"train": {"epochs": 2, "batch_size": 8}})

    def sweep(self, keys, before_start=lambda number: None):
        class Runner(InProcess):
            def start(self, experiment):
                before_start(int(experiment.output.name))
                super().start(experiment)

            def close(self):
                for trainer in self.trainers.values():
                    trainer.close()

        with mock.patch("launcher.actions.sweeping.runners.LocalRunner", lambda *_: Runner()):
            sweep(str(self.write(keys)), as_json=True)
        return json.loads(self._capsys.readouterr().out)

    def compare(self, **flags):
        compare([str(self.output)], table_format="csv", **flags)
        return self._capsys.readouterr().out

    def trial(self, number):
        return self.output / f"trials/{number:03d}"

    def files(self):
        return {file: file.read_bytes() for file in self.output.rglob("*") if file.is_file()}


@pytest.fixture
def study(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("launcher.actions.sweeping.sweep.POLL_SECONDS", 0)
    return Study(tmp_path, capsys)


def states(ranking):
    return [(row["trial"], row["state"]) for row in ranking]


def full_disk(number):
    """Has the checkpoints of one trial fail to be written."""
    write = LocalStore.write

    def writing(store, pieces):
        if f"/trials/{number:03d}/checkpoints/" in store.url:
            raise OSError(errno.ENOSPC, "No space left on device")
        write(store, pieces)

    return mock.patch.object(LocalStore, "write", writing)


def test_no_trial_starts_on_data_that_has_changed_during_the_sweep(study):
    end = Sweeper._end

    def end_then_edit(sweeper, trial):
        end(sweeper, trial)
        write_line(study.folder / "val.csv", slope=0)

    with mock.patch.object(Sweeper, "_end", end_then_edit), pytest.raises(InputError, match=r"data\.val has changed"):
        study.sweep(RATES)
    assert not study.trial(1).exists()
    write_line(study.folder / "val.csv")
    assert states(study.sweep(RATES)) == [(1, "succeeded"), (0, "succeeded")]


def test_a_trial_that_had_other_data_is_never_ranked_or_averaged(study):
    keys, refusal = {"seeds": [1, 2]}, r"trials/001 had another data\.val"
    with pytest.raises(InputError, match=refusal):
        study.sweep(keys, lambda number: write_line(study.folder / "val.csv", slope=0 if number else 2))
    fit(study.trial(1) / "experiment.yaml")
    write_line(study.folder / "val.csv")
    for verb in (lambda: study.sweep(keys), study.compare):
        with pytest.raises(InputError, match=refusal):
            verb()
    assert not (study.output / "best.yaml").exists()
    shutil.rmtree(study.trial(1))
    assert states(study.sweep(keys)) == [(0, "succeeded"), (1, "succeeded")]


@pytest.mark.parametrize(
    "keys",
    [
        {"variants": {"all": {}, "small": {"data": {"train": "small.csv"}}}},
        {"space": {"data.train": ["train.csv", "small.csv"]}},
    ],
)
def test_a_swept_file_may_differ_from_the_others_and_not_from_itself(study, keys):
    write_line(study.folder / "small.csv", slope=3)
    study.sweep(keys | {"seeds": [1]})
    before = study.files()
    write_line(study.folder / "small.csv", slope=4)
    with pytest.raises(InputError, match=r"data\.train has changed since the trial"):
        study.sweep(keys | {"seeds": [1, 2]})
    assert study.files() == before
    write_line(study.folder / "small.csv", slope=3)
    assert [row["state"] for row in study.sweep(keys | {"seeds": [1, 2]})] == ["succeeded"] * 4


def test_a_digest_of_samples_from_an_earlier_release_is_the_same_data(study, monkeypatch):
    study.sweep({"seeds": [1]})
    monkeypatch.setattr(old_records, "SAMPLED_ABOVE", 0)
    monkeypatch.setattr(old_records, "_hash_samples", lambda file: f"samples of {file.read()}")
    files = [Location(str(study.folder / "train.csv"))]
    for record in (study.output / "sweep.json", study.trial(0) / "run.json"):
        record.write_text(record.read_text().replace(identity.content_digest(files), old_records.sampled_digest(files)))
    assert states(study.sweep({"seeds": [1, 2]})) == [(0, "succeeded"), (1, "succeeded")]
    assert [row["runs"] for row in csv.DictReader(io.StringIO(study.compare()))] == ["2"]


def test_test_scores_on_two_versions_of_a_file_are_not_averaged(study):
    """A job has its own copy of each local file, as this trial is given."""
    study.sweep({"seeds": [1, 2]})
    write_line(study.folder / "small.csv", slope=0)
    stored = study.trial(1) / "experiment.yaml"
    stored.write_text(stored.read_text().replace("test.csv", "small.csv"))
    with pytest.raises(InputError, match="have different test data"):
        study.compare(split="test")
    assert "test loss mean" in study.compare(split="test", assignments=[f"data.test={study.folder}/test.csv"])


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_trial_that_failed_on_a_full_disk_goes_on(study, by_hand):
    with full_disk(1):
        ranking = study.sweep(RATES)
    assert states(ranking) == [(0, "succeeded"), (1, "failed")] and "the disk is full" in ranking[1]["reason"]
    if by_hand:
        fit(study.trial(1) / "experiment.yaml")
        assert [row["runs"] for row in csv.DictReader(io.StringIO(study.compare()))] == ["1", "1"]
    ranking = study.sweep(RATES)
    assert states(ranking) == [(1, "succeeded"), (0, "succeeded")]
    assert ranking[0]["score"] == folder_of(study.trial(1)).status().best.value
    assert [folder_of(study.trial(number)).status().attempts for number in (0, 1)] == [1, 2]
    assert load_experiment(study.output / "best.yaml").optimizer.lr == 0.2


def test_a_trial_that_is_finished_by_hand_during_the_sweep_counts(study):
    with contextlib.ExitStack() as trouble:
        trouble.enter_context(full_disk(0))

        def finish_the_first(number):
            if number == 1:
                trouble.close()
                fit(study.trial(0) / "experiment.yaml")

        assert states(study.sweep(RATES, finish_the_first)) == [(1, "succeeded"), (0, "succeeded")]


def test_a_run_with_other_keys_does_not_pass_for_the_trial(study):
    with full_disk(1):
        study.sweep(RATES)
    values = load_experiment(study.trial(1) / "experiment.yaml").to_dict()
    shutil.rmtree(study.trial(1))
    fit(values, {"optimizer.lr": 0.1})
    with pytest.raises(InputError, match=r"differs from trial 1 in optimizer\.lr"):
        study.sweep(RATES)


def test_a_trial_whose_folder_was_removed_is_left_out_and_then_runs_again(study):
    keys = {"seeds": [1, 2]}
    ranking = study.sweep(keys)
    shutil.rmtree(study.trial(0))
    [row] = csv.DictReader(io.StringIO(study.compare()))
    assert (row["runs"], float(row["val loss mean"])) == ("1", ranking[1]["score"])
    assert study.sweep(keys) == ranking and (study.trial(0) / "model").is_dir()


def test_no_control_character_of_a_name_reaches_the_terminal(study, capsys):
    study.sweep({"variants": {"a\x1b[2J\x9b\rb": {}}})
    for table_format in get_args(TableFormat):
        compare([str(study.output)], table_format=table_format)
        printed = capsys.readouterr().out.replace("\r\n", "\n")
        assert "2J" in printed and not set("\x1b\x9b\r") & set(printed)


@pytest.mark.parametrize("flags", [{"metrics": ["los"]}, {"by": "seed"}, {"baseline": "none"}])
def test_a_mistake_leaves_an_earlier_plot(study, flags):
    study.sweep({"seeds": [1]})
    (plot := study.folder / "plot.png").write_text("earlier")
    with pytest.raises(InputError):
        study.compare(plot=str(plot), **flags)
    assert plot.read_text() == "earlier"
