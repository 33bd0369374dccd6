"""A download's folder holds one model, whatever it held before."""

import shutil
import signal
import subprocess
from pathlib import Path

import psutil
import pytest
import transformers

from launcher.actions.runs.downloading import download_model
from tests.support.models.lora import downloaded, with_lora
from tests.support.processes import PODTRAIN, eventually
from tests.support.tasks.troubled_task import Line, line_experiment
from tests.support.training import fit, folder_of
from train_entry import InputError, Trainer
from train_entry.errors import StorageError
from train_entry.storage import Location

ONE_STEP = {"train": {"max_steps": 1}, "schedule": {}}


@pytest.fixture
def root(tmp_path):
    """fsspec's memory is a stand-in here. The cluster tests give real servers."""
    return Location.parse(f"memory://{tmp_path.name}")


def files_in(folder):
    return {str(path.relative_to(folder)): path.is_dir() or path.read_bytes() for path in folder.rglob("*")}


def test_nothing_of_an_earlier_model_stays_and_the_users_files_do(make, tmp_path):
    values = make() | ONE_STEP
    chatty = shutil.copytree(values["model"]["pretrained"], tmp_path / "chatty")
    (chatty / "chat_template.jinja").write_text("{{ messages }}")
    fit(with_lora(values, pretrained=str(chatty)), {"output": tmp_path / "adapter"})
    fit(values)
    folder = downloaded(tmp_path / "adapter", tmp_path / "folder")
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template and (folder / "base_model").exists()
    (folder / "README.md").write_bytes(b"mine")

    downloaded(values["output"], folder)
    assert files_in(folder) == files_in(Path(values["output"], "model")) | {"README.md": b"mine"}
    assert transformers.AutoTokenizer.from_pretrained(folder).chat_template is None

    (tmp_path / "other").mkdir()
    shutil.copy(chatty / "chat_template.jinja", tmp_path / "other")
    with pytest.raises(InputError, match=r"already holds chat_template\.jinja"):
        downloaded(values["output"], tmp_path / "other")


class LineWithNotes(Line):
    def save(self, model, folder):
        super().save(model, folder)
        (folder / "scale.txt").write_text("2")


def test_the_files_of_an_earlier_model_of_ones_own_task_go_too(tmp_path):
    values = line_experiment(tmp_path)
    fit(values)
    fit(values, {"task": f"{__name__}:LineWithNotes", "output": tmp_path / "notes"})
    assert (downloaded(tmp_path / "notes", tmp_path / "folder") / "scale.txt").exists()
    assert files_in(downloaded(values["output"], tmp_path / "folder")) == files_in(tmp_path / "run/model")


def test_an_upload_that_fails_leaves_the_earlier_download_on_a_store(tmp_path, root, monkeypatch):
    values, target = line_experiment(tmp_path), root / "served"
    fit(values)
    fit(values, {"seed": 5, "output": tmp_path / "later"})

    def contents(folder):
        return {name: (folder / name).read() for name in folder.walk()}

    def copy_all_but_weights(self, source, copy=Location.copy_from):
        if self.url.startswith(target.url) and self.name == "model.safetensors":
            raise StorageError("the store is away")
        copy(self, source)

    download_model(folder_of(values["output"]), target)
    with monkeypatch.context() as patch, pytest.raises(StorageError):
        patch.setattr(Location, "copy_from", copy_all_but_weights)
        download_model(folder_of(tmp_path / "later"), target)
    earlier = contents(Location.parse(tmp_path / "run/model"))
    assert contents(target) == earlier
    download_model(folder_of(tmp_path / "later"), target)
    assert contents(target) == contents(Location.parse(tmp_path / "later/model")) != earlier


def test_sigterm_to_the_export_of_a_step_leaves_no_process_and_no_folder(make, tmp_path, monkeypatch):
    Trainer(values := with_lora(make()) | ONE_STEP).fit()
    (temporary := tmp_path / "tmp").mkdir()
    monkeypatch.setenv("TMPDIR", str(temporary))
    with subprocess.Popen([*PODTRAIN, "download", values["output"], tmp_path / "merged", "--step=1"]) as process:
        (export,) = eventually(psutil.Process(process.pid).children)
        eventually(lambda: "train_entry.commands.exporting" in export.cmdline())
        process.send_signal(signal.SIGTERM)
    is_left_running = export.is_running()
    if is_left_running:
        export.kill()
    assert process.returncode == 143 and not is_left_running
    assert not (tmp_path / "merged").exists() and not list(temporary.iterdir())
