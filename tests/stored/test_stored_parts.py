"""The parts of a prediction, with their checksums, as they were first stored."""

import shutil
from pathlib import Path

import pytest

from train_entry.commands.prediction.parts import Parts
from train_entry.storage import Location


@pytest.mark.parametrize(("sample", "missing"), [("format-2", [0, 1]), ("format-3", [0])])
def test_a_stored_part_is_kept_only_if_it_has_its_checksum(tmp_path, sample, missing):
    shutil.copytree(Path(__file__).parent / sample / "predictions.csv.parts", tmp_path / "predictions.csv.parts")
    parts = Parts(Location(str(tmp_path / "predictions.csv")))
    parts.begin(plan := parts.plan())
    assert parts.missing(plan) == missing
