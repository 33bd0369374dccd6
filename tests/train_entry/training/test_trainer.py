import csv
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.support.training import fit, folder_of, history, weights_of
from train_entry import Trainer, load_experiment


def test_validation_comes_by_steps_and_at_the_end(make):
    values = make("probe") | {"validation": {"every_steps": 4, "on_train": True}}
    fit(values)
    rows = history(values["output"], "val")
    assert [row["step"] for row in rows] == [4, 8, 9]
    assert rows[0]["train_mse"] != rows[0]["mse"] == pytest.approx(rows[0]["loss"])


@pytest.mark.parametrize("mode", ["min", "max"])
def test_the_model_is_the_best_validations_in_either_direction(make, mode):
    values = make("probe") | {"validation": {"every_steps": 1, "metric": "mse", "mode": mode}}
    values["checkpoint"] = {"every_steps": 1, "keep": 2}
    trainer, seen = Trainer(load_experiment(values)), []
    while not trainer.finished:
        seen.append((trainer.step(), weights_of(trainer.model)))
    best, weights = {"min": min, "max": max}[mode](seen, key=lambda pair: pair[0].metrics["mse"])

    output = Path(values["output"])
    np.testing.assert_equal(load_file(output / "model/model.safetensors"), weights)
    assert folder_of(output).status().best.model_dump() == {
        "step": best.step,
        "metric": "mse",
        "value": best.metrics["mse"],
    }
    scores = {name: float(value) for name, value in csv.reader((output / "best_metrics.csv").read_text().splitlines())}
    assert scores == best.metrics
    assert sorted(path.name for path in (output / "checkpoints").iterdir()) == ["step-00000008", "step-00000009"]


def test_patience_ends_the_run(make):
    values = make("probe") | {"validation": {"every_steps": 1, "mode": "max", "patience": 3}}
    fit(values)
    status = folder_of(values["output"]).status()
    assert (status.state, status.step, status.best.step) == ("succeeded", 4, 1)
    assert "no new best" in status.reason


def test_without_validation_data_the_model_is_the_last(make):
    values = make()
    weights = fit(values, {"data.val": None})
    np.testing.assert_equal(load_file(Path(values["output"]) / "model/model.safetensors"), weights)
    assert history(values["output"], "val") == []


def test_a_checkpoint_is_taken_by_time_too(make):
    values = make("probe") | {"checkpoint": {"every_seconds": 1e-6, "keep": 100}}
    fit(values)
    assert folder_of(values["output"]).checkpoints.steps() == list(range(1, 10))


def test_loader_threads_change_nothing(make, tmp_path):
    np.testing.assert_equal(fit(make(), {"data.workers": 2, "output": tmp_path / "other"}), fit(make()))
