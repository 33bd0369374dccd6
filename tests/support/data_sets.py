"""Small data sets, and the `datasets` library set up to make no request."""

import datasets
import yaml

from train_entry import load_experiment
from train_entry.storage import Location

datasets.config.HF_HUB_OFFLINE = True
datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False
datasets.disable_progress_bars()


def write_repository(folder, names, card=None):
    """Each file has one row, whose text is the file's name. `card` is the header of the README."""
    root = Location(str(folder))
    (root / "README.md").write((f"---\n{yaml.safe_dump(card)}---\n" if card else "") + "# A data set\n")
    for name in names:
        (root / name).write(f"text,label\n{name},0\n")
    return folder


def experiment_on(output="unused", **data):
    values = {"name": "x", "task": "classification", "model": {"pretrained": "someone/model"}}
    return load_experiment(values | {"output": str(output), "data": data})
