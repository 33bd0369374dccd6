"""A regression learns its targets in any unit."""

import json

import pytest

from tests.support.cases import sentences
from tests.support.training import history, train


@pytest.mark.parametrize("unit", [100_000, pytest.param(1, marks=pytest.mark.long)])
def test_targets_in_the_hundred_thousands_are_learnt_as_small_ones_are(tmp_path, tiny, unit):
    first_words = ["good", "bad"] * 8
    rows = [
        {"text": " ".join([first, *words]), "price": unit * (5 if first == "good" else 3)}
        for first, words in zip(first_words, sentences(len(first_words), 1, longest=2), strict=True)
    ]
    (tmp_path / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {
        "name": "prices",
        "task": "regression",
        "output": str(tmp_path / "run"),
        "model": {"pretrained": str(tiny()), "dropout": 0.0},
        "data": dict.fromkeys(("train", "val"), str(tmp_path / "rows.jsonl")) | {"targets": "price"},
        "train": {"max_steps": 30, "batch_size": 16},
        "optimizer": {"lr": 0.003},
        "validation": {"every_steps": 30},
    }
    train(values)
    assert history(tmp_path / "run", "val")[-1]["r2"] > 0.9
