"""`format-2/lora/` has a LoRA run that was stopped at step 4 of 9, and whose base is left only in the run's folder."""

import json
import shutil
from pathlib import Path

import pytest

from tests.support.inference import printed
from tests.support.models.lora import downloaded
from tests.support.training import fit, history


def test_a_stored_lora_run_is_evaluated_merged_and_resumed(tmp_path):
    root = shutil.copytree(Path(__file__).parent / "format-2/lora", tmp_path / "stored")
    run, expected = root / "run", json.loads((root / "losses.json").read_text())
    for model in (run / "model", downloaded(run, tmp_path / "plain", merge=True)):
        assert printed("evaluate", model, root / "val.csv")[0]["loss"] == pytest.approx(expected[3], rel=1e-4)

    shutil.copytree(next((run / "base_model").iterdir()), root / "bert")
    assert [row["loss"] for row in history(run)] == pytest.approx(expected[:5])
    fit(root / "lora.yaml")
    assert [row["loss"] for row in history(run)] == pytest.approx(expected, rel=1e-3)
