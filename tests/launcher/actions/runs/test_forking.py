"""A fork that cannot start, that has nothing to train, or whose keys differ in kind from its parent's."""

import shutil

import pytest

from launcher.actions.runs.forking import fork
from tests.support.inference import exporting_here
from tests.support.models.lora import downloaded, with_lora
from tests.support.tasks.failing_task import failing_experiment
from tests.support.training import fit, folder_of, history, stop_at
from train_entry import InputError, Trainer


@pytest.fixture
def parent(tmp_path):
    """Six steps of five an epoch, whose length is given in `max_steps`."""
    fit(values := failing_experiment(tmp_path))
    return folder_of(values["output"])


def test_a_fork_can_be_made_again_until_it_has_trained(parent, tmp_path):
    with pytest.raises(InputError, match=r"train\.max_tokens"):
        Trainer(fork(parent, "child", 2, {"train.max_tokens": 4}, False))
    with pytest.raises(InputError, match="holds a run already"):
        fork(folder_of(tmp_path / "child"), "child", 2, {}, False)
    experiment = fork(parent, "child", 4, {}, False)
    with Trainer(experiment), pytest.raises(InputError, match="holds a run already"):
        fork(parent, "child", 2, {}, False)
    stop_at(experiment.to_dict(), 5)
    with pytest.raises(InputError, match="holds a run already"):
        fork(parent, "child", 2, {}, False)
    Trainer(experiment).fit()
    assert history(tmp_path / "child") == history(parent.root)


def test_a_fork_may_give_its_length_in_epochs_where_its_parent_gave_steps(parent):
    assert Trainer(fork(parent, "longer", 4, {"train.epochs": 2}, False)).fit().step == 10
    with pytest.raises(InputError, match="would end at step 5, and begins at 6"):
        Trainer(fork(parent, "shorter", 6, {"train.epochs": 1}, False))


@pytest.mark.parametrize("weights_only", [True, False])
def test_a_fork_refuses_another_pretrained_model(make, tiny, tmp_path, weights_only):
    fit(values := make() | {"train": {"max_steps": 1}, "schedule": {}})
    with exporting_here(), pytest.raises(InputError, match=r"from the checkpoint, so model\.pretrained cannot change"):
        fork(folder_of(values["output"]), "child", 1, {"model.pretrained": str(tiny("roberta"))}, weights_only)
    assert not (tmp_path / "child").exists()


def test_a_lora_fork_with_no_step_left_has_its_own_copy_of_the_base(make, tmp_path):
    base = shutil.copytree(make()["model"]["pretrained"], tmp_path / "base")
    fit(values := with_lora(make(), pretrained=str(base)) | {"train": {"max_steps": 1}, "schedule": {}})
    Trainer(fork(folder_of(values["output"]), "copy", "last", {}, False)).fit()
    weights = (base / "model.safetensors").read_bytes()
    shutil.rmtree(base)
    shutil.rmtree(values["output"])
    (copy,) = downloaded(tmp_path / "copy", tmp_path / "download").glob("base_model/*/model.safetensors")
    assert copy.read_bytes() == weights
