"""With the real TensorBoard reader and the real W&B client, offline."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.training import fit, folder_of, history, stop_at
from train_entry import Callback, Trainer, load_experiment
from train_entry.tracking.tensorboard import TensorBoard

READER = """
import json, sys
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
events = EventAccumulator(sys.argv[1]).Reload()
print(json.dumps({tag: [(e.step, e.value) for e in events.Scalars(tag)] for tag in events.Tags()["scalars"]}))
"""


@pytest.fixture
def output(tmp_path):
    return str(tmp_path / "run")


class CrashAtStep7(Callback):
    def on_step(self, trainer, step, losses):
        if step == 7:
            raise ZeroDivisionError


def curves(output):
    # For s3://, TensorBoard takes the store's address from S3_ENDPOINT.
    environment = os.environ | {"S3_ENDPOINT": os.environ.get("AWS_ENDPOINT_URL", "")}
    return json.loads(subprocess.check_output([sys.executable, "-c", READER, f"{output}/tensorboard"], env=environment))


def test_tensorboard_shows_one_curve_for_each_term_through_a_crash(make, output):
    values = make("distillation") | {
        "output": output,
        "logging": {"tensorboard": True},
        "checkpoint": {"every_steps": 4},
    }
    with pytest.raises(ZeroDivisionError):
        Trainer(load_experiment(values), callbacks=[CrashAtStep7()]).fit()
    assert folder_of(output).checkpoints.newest_step() == 4  # so steps 5 and 6 are done and logged again
    fit(values)
    found = curves(output)
    for split, name in [("train", "loss"), ("train", "hard_loss"), ("train", "distillation_loss"), ("val", "accuracy")]:
        assert found[f"{split}/{name}"] == [[row["step"], pytest.approx(row[name])] for row in history(output, split)]


def test_wandb_records_both_attempts_as_one_run(make, tmp_path, monkeypatch):
    from wandb.proto.wandb_internal_pb2 import Record

    for name in ("DIR", "CACHE_DIR", "CONFIG_DIR", "DATA_DIR"):
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    values = make("probe") | {"logging": {"wandb": {"project": "tests", "group": "study", "tags": ["a b"]}}}
    values["cluster"] = {"env": {"TEAM": "only-for-the-pods"}}
    stop_at(values, 4)
    fit(values)

    records = [
        Record.FromString(each) for file in sorted(tmp_path.glob("wandb/offline-*/*.wandb")) for each in log_of(file)
    ]
    runs = {(record.run.project, record.run.run_id) for record in records if record.HasField("run")}
    assert runs == {("tests", folder_of(values["output"]).record().id)}
    assert {(each.run.run_group, *each.run.tags) for each in records if each.HasField("run")} == {("study", "a b")}
    sections = {item.key for each in records if each.HasField("run") for item in each.run.config.update}
    assert {"train", "optimizer"} <= sections and "cluster" not in sections
    assert not any(b"only-for-the-pods" in each.SerializeToString() for each in records)
    rows = [
        {item.key or "/".join(item.nested_key): json.loads(item.value_json) for item in r.history.item} for r in records
    ]
    logged = [(row["step"], row["train/loss"]) for row in rows if "train/loss" in row]
    assert logged == [(row["step"], row["loss"]) for row in history(values["output"], "train")]


def log_of(file):
    """The records of W&B's transaction log: after a 7-byte header, fragments in blocks of 32 KiB."""
    content, position, record = Path(file).read_bytes(), 7, b""
    while position < len(content):
        if -position % 32768 in range(1, 7):
            position += -position % 32768
            continue
        size, kind = int.from_bytes(content[position + 4 : position + 6], "little"), content[position + 6]
        record += content[position + 7 : position + 7 + size]
        position += 7 + size
        if kind in (1, 4):
            yield record
            record = b""


def test_a_failing_tracker_never_stops_training(make, monkeypatch, messages):
    monkeypatch.setitem(sys.modules, "wandb", None)
    monkeypatch.setattr(TensorBoard, "log", lambda *_: 1 / 0)
    values = make("probe") | {"logging": {"tensorboard": True, "wandb": {}}, "checkpoint": {"every_steps": 1}}
    fit(values)
    assert folder_of(values["output"]).status().state == "succeeded"
    assert messages.text.count("TensorBoard failed") == 1 and 'pip install ".[wandb]"' in messages.text
