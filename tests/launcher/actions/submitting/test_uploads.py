"""An uploaded input must be, to a pod, the same input."""

import secrets

import pytest

from launcher.actions.submitting.uploads import plan_upload
from train_entry.config.section import DataPath, ModelPath, NamedPath
from train_entry.runs.attempts import Attempt, Owner
from train_entry.runs.folder import RunFolder
from train_entry.runs.starting.identity import content_digest, input_files, model_identity
from train_entry.runs.status import Status
from train_entry.runs.weights.best_model import NO_MODEL, StoredModel
from train_entry.storage import Location

FILES = ["b/2.csv", "a/10.csv", "a/9.csv", "a/notes.txt", "set [1].csv", "tokens.bin", "tokens.idx"]


@pytest.fixture
def output():
    return Location(f"memory://{secrets.token_hex(4)}/run")


@pytest.fixture
def folder(tmp_path):
    for name in FILES:
        (Location(str(tmp_path)) / name).write(f"the content of {name}")
    return tmp_path


def uploaded(path, output):
    upload = plan_upload(NamedPath(("key",), path), output)
    upload.execute()
    return type(path)(upload.target.url)


@pytest.mark.parametrize(
    ("written", "names"),
    [
        ("a/9.csv", ["9.csv"]),
        ("set [1].csv", ["set [1].csv"]),
        ("a/*.csv", ["10.csv", "9.csv"]),
        ("*/*.csv", ["10.csv", "9.csv", "2.csv"]),
        ("**/2.csv", ["2.csv"]),
        ("tokens", ["tokens.bin", "tokens.idx"]),
    ],
)
def test_data_keeps_its_files_their_order_and_its_digest(folder, output, written, names):
    local = DataPath(f"{folder}/{written}")
    remote = uploaded(local, output)
    assert remote.url.startswith(f"{output}/inputs/")
    assert [file.name for file in input_files(remote, "key")] == names
    assert content_digest(input_files(remote, "key")) == content_digest(input_files(local, "key"))


def test_planning_writes_nothing_and_a_repeat_uploads_nothing(folder, output, monkeypatch):
    path = DataPath(f"{folder}/a/*.csv")
    plan_upload(NamedPath(("key",), path), output)
    assert not output.exists()
    first = uploaded(path, output)
    monkeypatch.setattr(Location, "copy_from", lambda *arguments: pytest.fail("uploaded again"))
    assert uploaded(path, output) == first


def test_changed_data_never_replaces_what_a_running_job_reads(folder, output):
    path = DataPath(f"{folder}/a/9.csv")
    first = uploaded(path, output)
    path.write("THE CONTENT OF a/9.csv")
    assert uploaded(path, output).read() == b"THE CONTENT OF a/9.csv"
    assert first.read() == b"the content of a/9.csv"


def test_a_model_folder_keeps_its_identity(folder, output):
    (folder / "a/linked.json").symlink_to(folder / "tokens.bin")  # as in the hub's cache
    (folder / "a/tf_model.h5").write_text("not for torch")
    local = ModelPath(f"{folder}/a")
    remote = uploaded(local, output)
    assert remote.names() == ["10.csv", "9.csv", "linked.json", "notes.txt"]
    assert model_identity(remote, {}, "key") == model_identity(local, {}, "key")


def test_of_an_earlier_run_only_the_model_is_uploaded(folder, output):
    local = ModelPath(f"{folder}/earlier")
    run = RunFolder(local)
    attempt = run.attempts.claim(Attempt(id="", owner=Owner.this_process(), status=Status(state="succeeded")))
    files = {"model.safetensors": folder / "tokens.bin", "config.json": folder / "tokens.idx"}
    model = StoredModel(step=1, metrics={}, files=run.models.store(attempt.id, files, NO_MODEL))
    run.models.publish(attempt.id, model, NO_MODEL, files)
    remote = uploaded(local, output)
    assert remote.names() == ["config.json", "model.safetensors"]
    assert model_identity(remote, {}, "key") == model_identity(local, {}, "key")


def test_an_edit_that_keeps_the_size_of_a_file_is_uploaded(folder, output):
    file, path = folder / "large.txt", DataPath(f"{folder}/large.txt")
    file.write_bytes(bytes(3 << 20))
    first = plan_upload(NamedPath(("key",), path), output)
    with file.open("r+b") as stream:
        stream.seek((1 << 20) + 10)
        stream.write(b"edited")
    assert plan_upload(NamedPath(("key",), path), output).target != first.target
