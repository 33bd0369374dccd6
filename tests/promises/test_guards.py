"""One run per output, and one writer at a time."""

import json
import shutil
import time
from pathlib import Path

import pytest

from tests.support.processes import on_ranks, podtrain, write_experiment
from tests.support.training import fit, folder_of, history, outcome_of, stop_at
from train_entry import InputError, TrainingError, load_experiment
from train_entry.runs.attempts import CLAIM_SECONDS, Attempts, Owner
from train_entry.runs.claim import Claim
from train_entry.runs.starting import identity
from train_entry.runs.starting.admission import admit
from train_entry.runs.starting.restarts import carry_out_restart, request_restart
from train_entry.runs.status import JobReference


@pytest.fixture
def values(make):
    return make("probe")


def files_of(output):
    return {path: path.read_bytes() for path in Path(output).rglob("*") if path.is_file()}


def test_a_changed_experiment_is_refused_with_what_differs(values):
    stop_at(values, 2)
    before = files_of(values["output"])
    with pytest.raises(InputError, match=r"optimizer.lr was 0.01 and is 0.5; seed was 3 and is 0.*overwrite=True"):
        fit(values, {"optimizer.lr": 0.5, "seed": 0})
    with pytest.raises(InputError, match=r"train.epochs was 3 and is 2"):
        fit(values, {"train.epochs": 2})
    train = Path(values["data"]["train"])
    train.write_text(train.read_text().replace(" red ", " blue "))
    with pytest.raises(InputError, match=r"the content of data\.train has changed"):
        fit(values)
    assert files_of(values["output"]) == before


def test_paths_and_operational_keys_may_change(values, tmp_path):
    fit(values, {"output": tmp_path / "whole"})
    stop_at(values, 4)
    changes = {
        "output": shutil.move(values["output"], tmp_path / "moved"),
        "data.train": shutil.move(values["data"]["train"], tmp_path / "renamed.csv"),
        "model.language_model": shutil.copytree(values["model"]["language_model"], tmp_path / "copy"),
    }
    fit(values, changes | {"checkpoint.keep": 1, "logging.every_steps": 1, "data.workers": 1, "cluster.nodes": 4})
    assert outcome_of(tmp_path / "moved") == outcome_of(tmp_path / "whole")


def test_a_hub_model_stays_on_its_commit_unless_another_is_asked_for(values, monkeypatch):
    """With a stand-in for the hub."""
    values["model"]["language_model"] = "some/model"
    commits = {None: "a" * 40, "v2": "c" * 40}
    monkeypatch.setattr(identity, "hub_commit", lambda name, revision, key: commits[revision])
    first = identity.identify(load_experiment(values), {})
    commits[None] = "b" * 40
    assert identity.identify(load_experiment(values), first.revisions) == first
    moved = identity.identify(load_experiment(values, {"model.revision": "v2"}), first.revisions)
    with pytest.raises(InputError, match=r"was at commit a+ and is at c+"):
        identity.check_same_run(values["output"], first, moved)


def test_a_finished_run_can_be_lengthened_and_keeps_its_warm_up(values, messages):
    values["schedule"] = {"type": "linear", "warmup_fraction": 0.3}
    fit(values)
    first = history(values["output"])
    fit(values, {"train.epochs": 10})
    assert "Notice: train.epochs was 3 and is 10" in messages.text
    assert history(values["output"])[: len(first)] == first
    rates = [row["lr"] for row in history(values["output"], "train")]
    assert rates[9:] == pytest.approx([0.01 * (30 - done) / (30 - 3) for done in range(9, 30)])


def test_micro_batches_stay_with_the_run_and_rise_only_if_defaulted(values, messages):
    def slices():
        return folder_of(values["output"]).checkpoints.newest_whole().state["progress"]["micro_batches"]

    on_ranks(2, stop_at, values, 1)
    stop_at(values, 2)
    assert slices() == 2
    on_ranks(3, stop_at, values, 3)
    assert slices() == 3
    with pytest.raises(AssertionError, match="2 micro-batches cannot occupy 3 processes"):
        on_ranks(3, fit, values, {"train.micro_batches": 2})
    fit(values, {"cluster.nodes": 4, "output": f"{values['output']}-b"})
    assert "micro-batches: 4; processes: 1" in messages.text


def test_overwrite_and_from_step(values, tmp_path):
    values["checkpoint"] = {"every_steps": 2}
    fit(values)
    expected, file = outcome_of(values["output"]), write_experiment(tmp_path, values)
    assert "Kept steps: 6, 8, 9" in podtrain("run", file, "--from-step", 5, code=2).stderr
    podtrain("run", file, "--overwrite", "--set", "data.text=missing", code=2)
    said = podtrain("run", file, "--overwrite", "--set", "model.layer=9", code=2).stderr
    assert "no layer 9." in said and "Nothing was removed" in said
    assert outcome_of(values["output"]) == expected

    assert "Resuming from step 6" in podtrain("run", file, "--from-step", 6).stderr
    assert outcome_of(values["output"]) == expected

    podtrain("run", file, "--overwrite", "--set", "train.epochs=1", "--set", "seed=1")
    folder = folder_of(values["output"])
    assert (folder.status().step, folder.status().attempts, folder.checkpoints.steps()) == (3, 1, [2, 3])
    assert len(history(values["output"])) == 4


def test_a_run_whose_checkpoints_were_removed_keeps_its_model(values):
    fit(values)
    shutil.rmtree(Path(values["output"], "checkpoints"))
    before = files_of(values["output"])
    for overrides in ({}, {"train.epochs": 9}):
        with pytest.raises(InputError, match="has no checkpoint left"):
            fit(values, overrides)
    assert files_of(values["output"]) == before


def test_going_back_drops_later_metrics_and_models(values):
    values["checkpoint"] = {"every_steps": 4}
    fit(values)
    folder = folder_of(values["output"])
    request_restart(folder, Owner.this_process(), False, 4)
    (claim := Claim(load_experiment(values), Owner.this_process())).abandon()
    carry_out_restart(folder, claim.attempt.id)
    assert (folder.history()[-1]["step"], folder.models.current().step, folder.status().best.step) == (4, 3, 3)


def test_a_run_that_failed_before_any_result_can_be_corrected_in_place(values):
    with pytest.raises(InputError):
        fit(values, {"model.layer": 9})
    fit(values)
    assert folder_of(values["output"]).status().state == "succeeded"


def test_weights_that_overflow_never_replace_the_last_good_checkpoint(values):
    values |= {"optimizer": {"type": "sgd", "lr": 1e39}, "checkpoint": {"every_steps": 1, "keep": 1}}
    with pytest.raises(TrainingError, match="not finite"):
        fit(values)
    assert list(folder_of(values["output"]).checkpoints.committed()) == [1]  # warm-up makes the first step's rate 0


def test_somebodys_folder_is_not_taken_as_an_output(values, tmp_path):
    write_experiment(tmp_path, values)
    with pytest.raises(InputError, match=r"is not a podtrain run, yet holds experiment\.yaml"):
        fit(values, {"output": tmp_path})


def test_a_key_that_did_not_exist_when_the_run_began_may_have_its_default(values):
    stop_at(values, 1)
    file = Path(values["output"], "run.json")
    record = json.loads(file.read_text())
    del record["identity"]["train.shuffle"]
    file.write_text(json.dumps(record))
    with pytest.raises(InputError, match=r"train\.shuffle was unset and is False"):
        fit(values, {"train.shuffle": False})
    assert stop_at(values, 2) == 2


def test_a_later_format_is_refused(values):
    stop_at(values, 1)
    record = Path(values["output"], "run.json")
    record.write_text(json.dumps(json.loads(record.read_text()) | {"format": 3}))
    with pytest.raises(InputError, match=r"has format 3.*Upgrade"):
        fit(values)


def test_a_claim_holds_against_others_until_it_expires_but_not_against_its_own_job(values, monkeypatch):
    experiment, job = load_experiment(values), JobReference(kind="job", namespace="n", name="tiny")
    Claim(experiment, Owner(job=job, host="pod-1", pid=1, started=0)).abandon()
    before = files_of(values["output"])
    with pytest.raises(InputError, match="is being written by the job job/n/tiny"):
        fit(values)
    with pytest.raises(InputError, match="is being written"):
        admit(experiment, Owner.this_process(job.replace(name="other")), overwrite=True)
    assert files_of(values["output"]) == before

    Claim(experiment, Owner(job=job, host="pod-2", pid=1, started=0)).abandon()
    later = time.time() + CLAIM_SECONDS + 1
    monkeypatch.setattr(time, "time", lambda: later)
    assert folder_of(values["output"]).status().state == "stopped"
    fit(values)
    assert folder_of(values["output"]).status().attempts == 3


def test_of_two_that_claim_at_once_the_later_backs_off(values, monkeypatch):
    experiment, write, rival = load_experiment(values), Attempts.write, []

    def let_a_rival_in_first(attempts, attempt):
        monkeypatch.setattr(Attempts, "write", write)
        rival.append(Claim(experiment, Owner(host="elsewhere", pid=1, started=0)))
        rival[0].abandon()
        write(attempts, attempt)

    monkeypatch.setattr(Attempts, "write", let_a_rival_in_first)
    with pytest.raises(InputError, match="at the same moment"):
        Claim(experiment, Owner.this_process())
    assert folder_of(values["output"]).attempts.ids() == [rival[0].attempt.id]


def count_reductions(values):
    import torch.distributed as dist

    sizes, reduce = [], dist.all_reduce
    dist.all_reduce = lambda tensor, **options: sizes.append(tensor.numel()) or reduce(tensor, **options)
    weights = fit(values, {"train.micro_batches": 6})
    return sum(size >= sum(each.size for each in weights.values()) for size in sizes)


def test_accumulation_reduces_gradients_once_a_step(values):
    assert on_ranks(2, count_reductions, values) == [9, 9]
