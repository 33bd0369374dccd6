"""`--step` and `fork`, and the Trainer's `overwrite` and `load_best`."""

import json
from pathlib import Path
from unittest import mock

import pytest
from safetensors.numpy import load_file

from launcher.actions.runs.forking import fork
from tests.promises.test_every_task import for_tasks
from tests.support.inference import exporting_here, printed
from tests.support.models.lora import downloaded
from tests.support.processes import on_ranks, podtrain
from tests.support.training import checkpoint_tensors, fit, folder_of, history, outcome_of, train
from train_entry import InputError, Trainer, load_experiment

KEPT = {"checkpoint": {"every_steps": 1, "keep": 9}}


@for_tasks("probe", "tagging_with_lora")
def test_each_checkpoint_scores_as_it_did_in_training(make, tmp_path, task):
    values = make(task) | KEPT
    fit(values)
    losses = {row["step"]: row["loss"] for row in history(values["output"], "val")}
    with exporting_here():
        assert printed("evaluate", values["output"], step="last")[0]["loss"] == pytest.approx(losses[9], rel=1e-5)
    download = downloaded(values["output"], tmp_path / "download", step=3)
    assert printed("evaluate", download)[0]["loss"] == pytest.approx(losses[3], rel=1e-5) != losses[9]


def test_a_step_that_is_not_kept_or_whose_inputs_have_changed_is_refused(make, tmp_path):
    values = make("probe") | {"checkpoint": {"every_steps": 4}}
    fit(values)
    assert "--step: " in (said := podtrain("evaluate", values["output"], "--step", 5, code=2).stderr)
    assert "Kept steps: 4, 8, 9." in said
    with Path(values["data"]["train"]).open("a") as file:
        file.write("a cat,cat,1,1\n")
    with pytest.raises(InputError, match=r"data\.train has changed"):
        downloaded(values["output"], tmp_path / "download", step=4)


@pytest.mark.parametrize("step", [2, 3, 7])
def test_a_fork_that_changes_nothing_ends_as_its_parent_did(make, tmp_path, step):
    values = make("tagging") | KEPT
    fit(values)
    before = outcome_of(values["output"])
    Trainer(fork(folder_of(values["output"]), "child", step, {}, False)).fit()
    assert outcome_of(tmp_path / "child") == before
    assert outcome_of(values["output"]) == before


@pytest.mark.long
def test_a_sharded_checkpoint_is_forked_and_downloaded(make, tmp_path):
    values = make("causal_lm") | KEPT
    values["train"] |= {"exact": True, "micro_batches": 2, "shard": "all"}
    on_ranks(2, train, values)
    Trainer(fork(folder_of(values["output"]), "child", 4, {}, False)).fit()
    assert outcome_of(tmp_path / "child") == outcome_of(values["output"])
    weights = load_file(downloaded(values["output"], tmp_path / "download", step=9) / "model.safetensors")
    stored = checkpoint_tensors(tmp_path / "child")
    assert all((stored[f"model/{name}"] == weight).all() for name, weight in weights.items())


@pytest.mark.long
def test_a_fork_goes_on_with_its_own_keys(make, tmp_path):
    values = make("probe") | KEPT | {"schedule": {}}
    fit(values)
    changes = ["--set", "optimizer.lr=0.5", "--set", "train.epochs=4"]
    podtrain("fork", values["output"], "hot", "--step", 6, *changes)
    ours, theirs = history(tmp_path / "hot"), history(values["output"])
    assert ours[:8] == theirs[:8] and [row["lr"] for row in ours[8:] if "lr" in row] == [0.5] * 6
    assert json.loads(podtrain("status", tmp_path / "hot", "--json").stdout)["name"] == "hot"

    parent = folder_of(values["output"])
    Trainer(fork(parent, "decayed", 6, {"optimizer.weight_decay": 50.0}, False)).fit()
    decayed, plain = (
        abs(checkpoint_tensors(tmp_path / name)["model/output.weight"]).sum() for name in ("decayed", "run")
    )
    assert decayed < plain / 3
    with pytest.raises(InputError, match="holds a run already"):
        fork(parent, "hot", 6, {}, False)
    (tmp_path / "hot/run.json").write_text("damaged")
    with pytest.raises(InputError, match="holds a run already"):
        fork(parent, "hot", 6, {}, False)
    with pytest.raises(InputError, match="would end at step 9, and begins at 9"):
        fork(parent, "idle", "last", {"optimizer.lr": 0.1}, False)
    with pytest.raises(InputError, match=r"Give its end in train\.max_steps"):
        fork(parent, "idle", 6, {"train.batch_size": 16}, False)


def test_other_keys_need_weights_only(make, tmp_path):
    values, changes = make() | KEPT, {"optimizer": {"type": "sgd", "lr": 1e-12}}
    fit(values)
    parent = folder_of(values["output"])
    with pytest.raises(InputError, match=r"optimizer\.type.*cannot change.*--weights-only"):
        fork(parent, "child", 3, changes, False)
    assert not (tmp_path / "child").exists()
    with exporting_here():
        child = Trainer(fork(parent, "child", 3, changes, True))
    assert child.fit().val_loss == pytest.approx(history(values["output"], "val")[0]["loss"])


def test_a_fork_that_was_cut_off_is_no_run_and_can_be_made_again(make, tmp_path):
    values = make("probe") | KEPT
    fit(values)
    parent = folder_of(values["output"])
    with (
        mock.patch("train_entry.runs.folder.RunFolder.write_record", side_effect=KeyboardInterrupt),
        pytest.raises(KeyboardInterrupt),
    ):
        fork(parent, "child", 7, {}, False)
    Trainer(fork(parent, "child", 2, {}, False)).fit()
    assert history(tmp_path / "child") == history(values["output"])


def test_a_trainer_overwrites_only_for_an_experiment_that_can_start(make):
    values = make()
    fit(values)
    before = outcome_of(values["output"])
    with pytest.raises(InputError, match="no layer 7"):
        Trainer(load_experiment(values, {"model.freeze.layers": [7]}), overwrite=True)
    assert outcome_of(values["output"]) == before
    assert Trainer(load_experiment(values, {"train.epochs": 1}), overwrite=True).fit().step == 3
    assert len(history(values["output"])) == 4


def test_a_trainer_loads_its_best_model_once_it_is_done(make):
    values = make() | {"validation": {"metric": "loss", "mode": "max", "on_train": True}}
    values["validation"]["metric"] = "train_loss"  # so that the first validation stays the best
    trainer = Trainer(values)
    with pytest.raises(InputError, match=r"Call fit\(\) or close\(\) first"):
        trainer.load_best()
    trainer.fit()
    trainer.load_best()
    first, _, last = (row["loss"] for row in history(values["output"], "val"))
    assert trainer.evaluate()["loss"] == pytest.approx(first) != last
