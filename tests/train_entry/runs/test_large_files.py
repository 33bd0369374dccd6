"""Every byte of a very large input counts, and is read once. The files are sparse, and take no room."""

import hashlib
import json

import pytest
import torch

from tests.support.training import StopAt, folder_of
from train_entry import InputError, PodtrainError, Task, Trainer
from train_entry.runs import old_records
from train_entry.runs.weights.base_model import BaseRecord
from train_entry.storage import Location, cache

MIB = 1 << 20


class Constant(Task):
    def read(self, path, labelled=True):
        return [torch.ones(1)] * 4

    def build_model(self):
        return torch.nn.Linear(1, 1)

    def counts(self, batch):
        return {"loss": len(batch)}

    def forward(self, model, batch):
        return model(batch)

    def losses(self, output, batch):
        return {"loss": output.square().sum()}


@pytest.fixture(params=[260 * MIB, pytest.param(4097 * MIB, marks=pytest.mark.long)], ids=["small", "real"])
def large(request, tmp_path, monkeypatch):
    """A file of zeros over the size from which release 0.2.0 took samples. For the small one, that is lowered."""
    monkeypatch.setattr(old_records, "SAMPLED_ABOVE", min(old_records.SAMPLED_ABOVE, request.param - 1))
    monkeypatch.setattr(cache, "_SETTLED_SECONDS", 0)
    with (tmp_path / "large").open("wb") as file:
        file.truncate(request.param)
    return tmp_path / "large"


def keys(large):
    return {"name": "x", "output": str(large.parent / "run"), "data": {"train": str(large)}, "train": {"max_steps": 9}}


def train_until(large, step):
    with pytest.raises(PodtrainError, match="stopped on request"):
        Trainer(keys(large), Constant(), [StopAt(step)]).fit()
    assert folder_of(large.parent / "run").checkpoints.newest_step() == step


def edit_between_samples(large):
    with large.open("r+b") as file:
        file.seek(MIB + 10)
        file.write(b"edited")


def assert_is_refused(large):
    with pytest.raises(InputError, match=r"the content of data\.train has changed"):
        Trainer(keys(large), Constant())


def test_any_edit_is_noticed_and_a_new_machine_hashes_nothing_until_then(large, tmp_path, monkeypatch):
    hashed, file_digest = [], cache.file_digest
    monkeypatch.setattr(cache, "file_digest", lambda file: hashed.append(file.name) or file_digest(file))
    train_until(large, 1)
    monkeypatch.setenv("PODTRAIN_CACHE", str(tmp_path / "cache of a new pod"))
    train_until(large, 2)
    reads_before_the_edit = hashed.count("large")
    edit_between_samples(large)
    assert_is_refused(large)
    assert reads_before_the_edit == 1


def digest_of_samples(large):
    """Returns what release 0.2.0 stored for this file of zeros."""
    samples = hashlib.sha256(str(large.stat().st_size).encode())
    for _ in range(256):
        samples.update(bytes(MIB))
    return hashlib.sha256(samples.hexdigest().encode()).hexdigest()


def test_a_stored_adapter_finds_its_base_by_the_digest_of_samples(large):
    folder = Location(str(large.parent))
    assert BaseRecord(name=folder.url, content=digest_of_samples(large)).find([]) == folder


def test_a_run_that_stored_the_digest_of_samples_resumes_and_then_counts_every_byte(large):
    train_until(large, 1)
    record = json.loads((file := large.parent / "run/run.json").read_text())
    record["identity"]["data.train"] = {"content": digest_of_samples(large)}
    file.write_text(json.dumps(record | {"first_version": "0.2.0"}))
    train_until(large, 2)
    edit_between_samples(large)
    assert_is_refused(large)
