"""The records behind `--overwrite` and `--from-step`, under kills and other writers."""

import contextlib
import itertools
import shutil
from pathlib import Path

import pytest

from tests.support.tasks.failing_task import failing_experiment
from tests.support.training import fit, folder_of, history, outcome_of
from train_entry import Trainer, load_experiment
from train_entry.runs.attempts import Owner
from train_entry.runs.claim import Claim
from train_entry.runs.starting.admission import admit, admit_as_requested
from train_entry.runs.starting.restarts import cancel_restart, carry_out_restart, request_restart
from train_entry.runs.status import JobReference
from train_entry.storage import Location

DEAD = Owner.this_process().replace(started=0)
JOB = Owner.this_process(JobReference(kind="job", namespace="n", name="line"))


class Killed(BaseException):
    pass


@pytest.fixture
def values(tmp_path):
    fit(values := failing_experiment(tmp_path))
    return values


@contextlib.contextmanager
def killed_after(changes):
    """Stands in for SIGKILL: after this many writes and removals, every further one raises."""
    count = itertools.count()

    def mortal(method):
        def call(*arguments):
            if next(count) >= changes:
                raise Killed
            return method(*arguments)

        return call

    with pytest.MonkeyPatch.context() as patch:
        for name in ("write_chunks", "remove"):
            patch.setattr(Location, name, mortal(getattr(Location, name)))
        yield


@pytest.mark.parametrize("stride", [11, pytest.param(1, marks=pytest.mark.long)])
@pytest.mark.parametrize("from_step", [None, 2])
def test_a_kill_leaves_the_earlier_results_whole_or_replaced(values, tmp_path, from_step, stride):
    run, before, experiment = Path(values["output"]), outcome_of(values["output"]), load_experiment(values)
    shutil.copytree(run, tmp_path / "kept")
    folder, earlier_id, seen = folder_of(run), folder_of(run).record().id, set()
    for changes in itertools.count(0, stride):
        shutil.rmtree(run)
        shutil.copytree(tmp_path / "kept", run)
        is_done = False
        with killed_after(changes), contextlib.suppress(Killed):
            request_restart(folder, DEAD, from_step is None, from_step)
            (claim := Claim(experiment, DEAD)).abandon()
            folder.write_record(admit_as_requested(experiment, DEAD).record, experiment.to_yaml())
            carry_out_restart(folder, claim.attempt.id)
            is_done = True
        last_step = max((row["step"] for row in history(run)), default=None)
        seen.add(last_step)
        assert outcome_of(run) == before if last_step == 6 else last_step == from_step
        fit(values)
        assert outcome_of(run) == before and not (run / "attempts/restart/request.json").exists()
        if last_step is None:
            assert not list(run.rglob("00001-*")) and folder.record().id != earlier_id
        if is_done:
            break
    assert seen == {6, from_step}


def test_only_the_writer_that_asked_replaces_the_run(values):
    folder, before, experiment = folder_of(values["output"]), outcome_of(values["output"]), load_experiment(values)
    request_restart(folder, JOB, True, None)
    assert not admit_as_requested(experiment, JOB).finished
    assert admit(experiment, JOB).finished and admit_as_requested(experiment, Owner.this_process()).finished
    fit(values)
    assert outcome_of(values["output"]) == before and folder.attempts.pending_restart() is None


def test_a_trainer_that_is_closed_or_dropped_before_its_first_step_removes_nothing(values):
    before = outcome_of(values["output"])
    Trainer(values | {"seed": 1}, overwrite=True).close()
    assert outcome_of(values["output"]) == before
    dropped = Trainer(values | {"seed": 1}, overwrite=True)
    assert Trainer(values).finished and outcome_of(values["output"]) == before
    dropped.close()


def test_a_new_run_resolves_its_own_packages_and_a_failed_one_gives_the_earlier_back(values):
    folder = folder_of(values["output"])
    files = {f"{'a' * 16}.json": f'{{"name": "{"b" * 32}.whl"}}', f"{'b' * 32}.whl": "earlier"}
    for name, content in files.items():
        (folder.packages / name).write(content)
    request_restart(folder, JOB, True, None)
    assert folder.packages.names() == [f"{'b' * 32}.whl"]
    cancel_restart(folder)
    assert {name: (folder.packages / name).read().decode() for name in folder.packages.names()} == files

    request_restart(folder, JOB, True, None)
    (folder.packages / f"{'a' * 16}.json").write(f'{{"name": "{"c" * 32}.whl"}}')
    (folder.packages / f"{'c' * 32}.whl").write("new")
    (claim := Claim(load_experiment(values), JOB)).abandon()
    carry_out_restart(folder, claim.attempt.id)
    assert folder.packages.names() == [f"{'a' * 16}.json", f"{'c' * 32}.whl"]


def test_pieces_that_other_ranks_have_stored_already_outlive_the_removal(values):
    folder = folder_of(values["output"])
    request_restart(folder, JOB, False, 2)
    (claim := Claim(load_experiment(values), JOB)).abandon()
    folder.checkpoints.store_tensors(attempt := claim.attempt.id, 4, 1, b"piece")
    carry_out_restart(folder, attempt)
    assert list(folder.checkpoints.committed()) == [2]
    assert folder.checkpoints.at(4).names() == [f"{attempt}.piece-00001.json", f"{attempt}.piece-00001.safetensors"]
