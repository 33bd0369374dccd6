"""An adapter is only ever used with the very base that it was trained on, wherever that has gone."""

import json
import os
import shutil
import subprocess
from pathlib import Path
from unittest import mock

import pytest
import torch
from safetensors.torch import load_file, save_file

from launcher.actions.runs.downloading import download_model
from launcher.actions.submitting.uploads import plan_upload, with_uploads
from tests.support.inference import printed
from tests.support.models.lora import downloaded, with_lora
from tests.support.processes import on_ranks, podtrain
from tests.support.training import fit, folder_of, stop_at
from train_entry import InputError, Trainer, load_experiment
from train_entry.errors import PodtrainError
from train_entry.runs.attempts import Owner
from train_entry.storage import Location


@pytest.fixture
def values(make, tmp_path, tiny):
    shutil.copytree(tiny(), tmp_path / "base")
    values = with_lora(make(), pretrained=str(tmp_path / "base"))
    values["train"]["epochs"] = 1
    return values


def change_weights(folder):
    weights = {name: value * 2 for name, value in load_file(folder / "model.safetensors").items()}
    (folder / "model.safetensors").unlink()
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})


def files_in(folder):
    return {str(file.relative_to(folder)): file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def submitted(values, overrides, key):
    """Returns the experiment as pods get it, after the input of one key was uploaded."""
    experiment = load_experiment(values, overrides)
    upload = plan_upload(next(named for named in experiment.inputs() if named.key == key), experiment.output)
    upload.execute()
    return with_uploads(experiment, [upload])


def test_a_run_that_was_moved_finds_its_copy_of_the_base(values, tmp_path):
    fit(values)
    expected = printed("evaluate", tmp_path / "run")
    shutil.rmtree(tmp_path / "base")
    assert printed("evaluate", (tmp_path / "run").rename(tmp_path / "elsewhere")) == expected


def test_a_local_base_is_stored_once_and_serves_when_the_original_has_changed(values, tmp_path):
    run, base = tmp_path / "run", tmp_path / "base"
    stop_at(values, 1)
    (copy,) = (run / "base_model").iterdir()
    stored_at = (copy / "model.safetensors").stat().st_mtime_ns
    fit(values)
    assert files_in(copy) == files_in(base) and (copy / "model.safetensors").stat().st_mtime_ns == stored_at
    assert json.loads((run / "model/adapter_config.json").read_text())["base_model_name_or_path"] == str(base)
    assert not any(str(run).encode() in content for content in files_in(run / "model").values())

    expected = printed("evaluate", run)
    change_weights(base)
    assert printed("evaluate", run) == printed("evaluate", run / "model") == expected
    folder = downloaded(run, tmp_path / "adapter")
    with pytest.raises(InputError, match=r"the content of model\.pretrained has changed"):
        fit(values, {"train.epochs": 2})
    shutil.rmtree(run)
    assert printed("evaluate", folder) == expected
    shutil.rmtree(folder / "base_model")
    with pytest.raises(InputError, match=f"base model, {base}, has changed since training"):
        printed("evaluate", folder)
    shutil.rmtree(base)
    with pytest.raises(InputError, match="is no longer there"):
        printed("evaluate", folder)


def test_a_base_that_changes_before_it_is_stored_fails_the_run(values, tmp_path):
    trainer = Trainer(load_experiment(values))
    change_weights(tmp_path / "base")
    with pytest.raises(InputError, match="changed before it was copied"):
        trainer.fit()
    assert not folder_of(tmp_path / "run").has_results()


def test_a_run_as_the_base_may_be_overwritten_later(values, make, tmp_path):
    fit(make(), {"output": tmp_path / "first", "train.epochs": 1})
    fit(values, {"model.pretrained": tmp_path / "first"})
    named = json.loads((tmp_path / "run/model/adapter_config.json").read_text())["base_model_name_or_path"]
    assert named == str(tmp_path / "first/model")
    expected = printed("evaluate", tmp_path / "run")
    shutil.rmtree(tmp_path / "first")
    assert printed("evaluate", tmp_path / "run") == expected


def test_an_uploaded_base_is_not_stored_again_and_an_uploaded_adapter_brings_its_base(values, tmp_path):
    experiment = submitted(values, {}, ("model", "pretrained"))
    shutil.rmtree(tmp_path / "base")
    Trainer(experiment).fit()
    assert not (tmp_path / "run/base_model").exists()
    expected = printed("evaluate", tmp_path / "run")[0]

    again = {"train.init_from": tmp_path / "run", "model.pretrained": None, "output": tmp_path / "again"}
    experiment = submitted(values, again, ("train", "init_from"))
    shutil.rmtree(tmp_path / "run")
    with Trainer(experiment) as trainer:
        assert trainer.evaluate() == pytest.approx(expected)


def test_the_stored_base_is_counted_kept_by_prune_and_removed_by_overwrite(values, tmp_path):
    fit(values, {"checkpoint.every_steps": 1})
    run, stored = folder_of(tmp_path / "run"), files_in(tmp_path / "run/base_model")
    assert run.foreign_folders() == []
    assert run.measure() == sum(len(content) for name, content in files_in(tmp_path / "run").items() if "/" in name)
    podtrain("prune", tmp_path / "run", "--yes")
    assert run.checkpoints.steps() == [3] and files_in(tmp_path / "run/base_model") == stored
    with pytest.raises(InputError, match="is part of the run"):
        fit(values, {"model.pretrained": next((tmp_path / "run/base_model").iterdir())})
    (tmp_path / "run/base_model/notes.txt").write_text("mine")
    run.overwrite(Owner.this_process())
    assert files_in(tmp_path / "run/base_model") == {"notes.txt": b"mine"}


def test_a_hub_base_is_named_by_its_commit_and_not_stored(values, tmp_path, monkeypatch):
    from huggingface_hub import constants

    commit, cache = "c0" * 20, tmp_path / "hub"
    shutil.copytree(tmp_path / "base", cache / "models--acme--tiny/snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    fit(values, {"model.pretrained": "acme/tiny", "model.revision": commit})
    config = json.loads((tmp_path / "run/model/adapter_config.json").read_text())
    assert (config["base_model_name_or_path"], config["revision"]) == ("acme/tiny", commit)
    assert not any(str(cache).encode() in content for content in files_in(tmp_path / "run/model").values())
    folder = downloaded(tmp_path / "run", tmp_path / "adapter")
    assert not list(tmp_path.glob("*/base_model"))
    assert printed("evaluate", folder)[0]["loss"] == folder_of(tmp_path / "run").status().best.value


def test_an_adapter_and_its_merged_model_replace_each_other_and_nothing_else(values, make, tmp_path):
    fit(values)
    run, target = tmp_path / "run", tmp_path / "download"
    weights = lambda: sorted(file.name for file in target.glob("*.safetensors"))  # noqa: E731
    downloaded(run, target)
    downloaded(run, target, merge=True)
    assert weights() == ["model.safetensors"] and not (target / "adapter_config.json").exists()
    downloaded(run, target)
    assert weights() == ["adapter_model.safetensors"] and not (target / "config.json").exists()
    with pytest.raises(InputError, match="already holds"):
        downloaded(run, tmp_path / "base", merge=True)

    fit(make(), {"output": tmp_path / "full", "train.epochs": 1})
    plain = downloaded(tmp_path / "full", tmp_path / "plain", merge=True)
    torch.testing.assert_close(*(load_file(each / "model.safetensors") for each in (plain, tmp_path / "full/model")))


def test_an_export_that_fails_leaves_the_earlier_download_as_it_was(values, tmp_path, monkeypatch):
    fit(values)
    before = files_in(downloaded(tmp_path / "run", tmp_path / "download"))

    def killed_halfway(command, **options):
        (Path(json.loads(command[-1])["folder"]) / "config.json").write_text("{")
        return subprocess.CompletedProcess(command, -9)

    monkeypatch.setattr(subprocess, "run", killed_halfway)
    with pytest.raises(PodtrainError, match="The export was killed"):
        download_model(folder_of(tmp_path / "run"), Location(str(tmp_path / "download")), step="last")
    monkeypatch.setattr("train_entry.models.sharded_export.blocks_of", mock.Mock(side_effect=OSError("disk full")))
    with pytest.raises(PodtrainError, match="Cannot write the merged model: disk full"):
        downloaded(tmp_path / "run", tmp_path / "download", merge=True)
    assert files_in(tmp_path / "download") == before


def test_the_command_merges_a_run_that_has_moved_and_whose_base_is_gone(values, tmp_path):
    fit(values)
    expected = printed("evaluate", tmp_path / "run")[0]
    shutil.rmtree(tmp_path / "base")
    podtrain("download", (tmp_path / "run").rename(tmp_path / "moved"), tmp_path / "plain", "--merge")
    assert printed("evaluate", tmp_path / "plain")[0] == pytest.approx(expected, rel=1e-5)


def _error_with_a_base_for_each_rank(values, bases):
    try:
        fit(values, {"model.pretrained": bases[int(os.environ["RANK"])]})
    except InputError as error:
        return str(error)
    return None


@pytest.mark.long
def test_processes_that_have_loaded_different_bases_do_not_train(values, tmp_path, tiny):
    change_weights(tmp_path / "base")
    errors = on_ranks(2, _error_with_a_base_for_each_rank, values, [tmp_path / "base", tiny()])
    assert all("different versions of the base model" in error for error in errors)
