"""A run goes on with the settings by which it built its model, and an earlier adapter can start a new run."""

import shutil
from pathlib import Path

import torch
from safetensors.torch import load_file

from tests.support.models.bases import with_peft
from tests.support.models.lora import logits_of
from train_entry import Trainer, load_experiment
from train_entry.runs.build_settings import FORMAT_1_SETTINGS, BuildSettings
from train_entry.runs.folder import RunRecord
from train_entry.storage import Location

STORED = Path(__file__).parent
RELEASE = STORED / "format-2/release"


def test_a_record_has_its_stored_settings_and_one_of_format_1_those_of_its_release():
    assert RunRecord.required(Location(str(RELEASE / "lora-t5/run.json"))).build == FORMAT_1_SETTINGS
    stored = RunRecord.required(Location(str(STORED / "format-3/run-with-build-settings.json")))
    assert stored.build == BuildSettings(
        keeps_tables_apart=True, trains_untrained_targets=True, keeps_other_parts=True, adds_balancing_loss=True
    )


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
