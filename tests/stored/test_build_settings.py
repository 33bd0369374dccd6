"""A run goes on with the settings by which it built its model, and an earlier adapter can start a new run."""

import contextlib
import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from launcher.actions.sweeping.record import SweepRecord
from tests.support.models.bases import with_peft
from tests.support.models.lora import logits_of
from tests.support.training import folder_of, history, train
from train_entry import InputError, Trainer, load_experiment
from train_entry.runs.build_settings import BuildSettings
from train_entry.runs.folder import RunRecord
from train_entry.runs.starting.identity import changed_keys, check_same_run, identify
from train_entry.runs.weights.model_card import ModelCard
from train_entry.storage import Location

STORED = Path(__file__).parent
RELEASE = STORED / "format-2/release"

CHANGED_AFTER_0_2_0 = {
    "precision": "fp32",
    "base_follows_precision": False,
    "lora_lr": 5e-5,
    "keeps_tables_apart": False,
    "trains_untrained_targets": False,
    "keeps_other_parts": False,
    "adds_balancing_loss": False,
    "adapts_experts": False,
    "always_lenient": True,
}
CHANGED_AFTER_0_1_0 = CHANGED_AFTER_0_2_0 | {
    "labels_as_written": True,
    "adds_word_spaces": False,
    "derives_config_values": False,
    "borrows_padding_id": False,
    "inherits_max_length": True,
}


@pytest.mark.parametrize(
    ("kind", "file", "expected"),
    [
        (RunRecord, "format-1/probe/run.json", CHANGED_AFTER_0_1_0),
        (ModelCard, "format-1/probe/model/podtrain.json", CHANGED_AFTER_0_1_0),
        (RunRecord, "format-2/release/lora-t5/run.json", CHANGED_AFTER_0_2_0),
        (ModelCard, "format-2/release/lora-t5/model/podtrain.json", CHANGED_AFTER_0_2_0),
        (RunRecord, "format-3/run-with-build-settings.json", {"precision": "bf16"}),
        (ModelCard, "format-3/card-with-build-settings.json", CHANGED_AFTER_0_1_0),
    ],
)
def test_a_record_has_the_settings_of_its_run_and_keeps_them_when_stored_again(tmp_path, kind, file, expected):
    record = kind.required(Location(str(STORED / file)))
    assert record.build.replace(guesses=[]) == BuildSettings(**expected)
    record.write(copy := Location(str(tmp_path / "copy.json")))
    assert kind.required(copy) == record


def test_the_record_inside_a_sweeps_has_the_settings_of_its_release():
    record = SweepRecord.required(Location(str(STORED / "format-1/sweeps/layers/sweep.json")))
    assert record.base.build.replace(guesses=[]) == BuildSettings(**CHANGED_AFTER_0_1_0)


@pytest.mark.parametrize(
    ("keys", "is_allowed"),
    [({"data.encoding": "cp1252"}, True), ({"data.quoting": True}, True), ({"data.encoding": "cp1251"}, False)],
)
def test_a_stored_run_may_name_only_what_its_release_guessed(keys, is_allowed):
    experiment = load_experiment(RELEASE / "regression.yaml", keys)
    stored = RunRecord.required(experiment.output / "run.json")
    with contextlib.nullcontext() if is_allowed else pytest.raises(InputError, match="was unset"):
        check_same_run(experiment.output, stored, identify(experiment, {}))


def test_a_stored_lora_run_keeps_the_default_learning_rate_that_it_began_with(tmp_path):
    """The sample names its rate, so this gives its copy the one that its release stored for a run that named none."""
    for name in ("data", "bases", "lora-tied"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    file, record = shutil.copy(RELEASE / "lora-tied.yaml", tmp_path), tmp_path / "lora-tied/run.json"
    values = json.loads(record.read_text())
    values["identity"]["optimizer.lr"] = 5e-5
    record.write_text(json.dumps(values))
    unset = {"optimizer.lr": None, "validation.examples": 0}
    with pytest.raises(InputError, match=r"optimizer\.lr was 5e-05 and is 0\.0002"):
        train(file, {"optimizer.lr": 2e-4})
    for output, lr in (("lora-tied", 5e-5), ("new", 2e-4)):
        submitted = load_experiment(file, unset | {"output": tmp_path / output}).to_dict()
        assert identify(load_experiment(submitted), {}).identity.get("optimizer.lr") is None
        train(submitted)
        assert history(tmp_path / output, "train")[-1]["lr"] == pytest.approx(lr / 7)
        assert not changed_keys(folder_of(tmp_path / output).record(), identify(load_experiment(submitted), {}))
        with pytest.raises(InputError, match=r"optimizer\.lr was .* and is 0\.001"):
            train(submitted, {"optimizer.lr": 1e-3})


def test_a_new_run_goes_on_from_an_adapter_whose_head_shared_the_embeddings_rows(tmp_path):
    for name in ("data", "bases", "lora-t5"):
        shutil.copytree(RELEASE / name, tmp_path / name)
    experiment, expected = shutil.copy(RELEASE / "lora-t5.yaml", tmp_path), load_file(RELEASE / "logits.safetensors")
    ids = expected["lora-t5.ids"].tolist()
    keys = {"output": tmp_path / "again", "train.init_from": tmp_path / "lora-t5", "train.epochs": 1, "data.val": None}
    with Trainer(load_experiment(experiment, keys)) as trainer:
        torch.testing.assert_close(logits_of(trainer.model, ids)[0], expected["lora-t5.logits"], rtol=1e-4, atol=1e-4)
        trainer.fit()
    assert not torch.equal(trainer.model.lm_head.weight[-1], trainer.model.shared.weight[-1])
    config = tmp_path / "again/model/adapter_config.json"  # which names the place where the base first lay
    config.write_text(config.read_text().replace("/srv/example", str(tmp_path)))
    loaded = with_peft(tmp_path / "again/model")
    torch.testing.assert_close(logits_of(loaded, ids), logits_of(trainer.model, ids), rtol=1e-4, atol=1e-4)
