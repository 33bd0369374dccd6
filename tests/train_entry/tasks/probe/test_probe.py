import csv
import os
from pathlib import Path

import numpy as np
import pytest
import scipy.stats
import sklearn.metrics
import torch
import transformers

from tests.support.processes import on_ranks
from tests.support.training import fit, history
from train_entry import InputError, Trainer, load_experiment


def rows_of(path):
    with Path(path).open() as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize(("pooling", "layer"), [("mean", None), ("cls", 1), ("last", 0)])
def test_scores_equal_scikit_learns_on_texts_embedded_one_by_one(make, tiny, pooling, layer):
    values = make("probe")
    trainer = Trainer(
        load_experiment(values, {"model.pooling": pooling, "model.layer": layer, "validation.batch_size": 3})
    )
    metrics = trainer.fit().metrics

    encoder, tokenizer = (
        transformers.AutoModel.from_pretrained(tiny()),
        transformers.AutoTokenizer.from_pretrained(tiny()),
    )
    rows, predicted = rows_of(values["data"]["val"]), []
    for row in rows:
        states = encoder(**tokenizer(row["text"], return_tensors="pt"), output_hidden_states=True).hidden_states
        states = states[-1 if layer is None else layer][0]
        vector = {"mean": states.mean(0), "cls": states[0], "last": states[-1]}[pooling]
        predicted.append(trainer.model.eval()(vector).tolist())
    predicted, gold = np.array(predicted), np.array([[float(row["size"]), float(row["reds"])] for row in rows])
    assert metrics["mse"] == pytest.approx(sklearn.metrics.mean_squared_error(gold, predicted), rel=1e-4)
    assert metrics["r2"] == pytest.approx(sklearn.metrics.r2_score(gold, predicted), rel=1e-4)
    assert metrics["pearson_reds"] == pytest.approx(scipy.stats.pearsonr(gold[:, 1], predicted[:, 1])[0], abs=1e-3)


def test_a_second_run_takes_its_embeddings_from_the_cache_unless_that_is_damaged(make, tmp_path, messages):
    values = make("probe")
    values["data"]["cache"] = str(tmp_path / "cache")
    first = fit(values)
    assert messages.text.count("Embedding") == 2
    np.testing.assert_equal(fit(values, {"output": tmp_path / "second"}), first)
    assert messages.text.count("Embedding") == 2

    file = max((tmp_path / "cache").rglob("*.safetensors"), key=lambda each: each.stat().st_size)
    file.write_bytes(file.read_bytes()[:-1] + b"x")
    np.testing.assert_equal(fit(values, {"output": tmp_path / "third"}), first)
    fit(values, {"output": tmp_path / "fourth", "model.layer": 1})
    assert messages.text.count("Embedding") == 5


def test_a_run_whose_embeddings_are_cached_loads_no_language_model(make, tmp_path, monkeypatch):
    values = make("probe")
    values["data"]["cache"] = str(tmp_path / "cache")
    first = fit(values)
    monkeypatch.setattr(transformers.AutoModel, "from_pretrained", lambda *_, **__: pytest.fail("it was loaded"))
    np.testing.assert_equal(fit(values, {"output": tmp_path / "second"}), first)


def fit_with_a_cache_for_each_rank(values, root):
    return fit(values, {"data.cache": f"{root}/cache-{os.environ['RANK']}"})


def test_ranks_stay_in_step_when_only_one_finds_the_width_in_its_cache(make, tmp_path):
    """That is so with a cache on each node's own disk, to which only rank 0 writes."""
    values = make("probe")
    fit(values, {"output": tmp_path / "first", "data.cache": tmp_path / "cache-0"})
    np.testing.assert_equal(*on_ranks(2, fit_with_a_cache_for_each_rank, values, str(tmp_path)))
    assert history(values["output"], "val")


def test_numeric_features_recover_a_linear_rule_on_a_held_out_fifth(tmp_path):
    points = np.random.default_rng(0).normal(size=(100, 2))
    (tmp_path / "t.csv").write_text("a,b,y\n" + "".join(f"{a},{b},{2 * a - b + 1}\n" for a, b in points))
    data = {"train": str(tmp_path / "t.csv"), "features": ["a", "b"], "targets": "y"}
    values = {"name": "rule", "task": "probe", "output": str(tmp_path / "run"), "data": data}
    weights = fit(values | {"train": {"epochs": 30}, "optimizer": {"type": "sgd", "lr": 0.1}})
    assert [*weights["output.weight"][0], *weights["output.bias"]] == pytest.approx([2, -1, 1], abs=1e-3)
    assert sum(row["examples"] for row in history(tmp_path / "run", "train")) == 30 * 80


def test_l1_is_the_mean_absolute_error(make):
    values = make("probe")
    keys = {"model.criterion": "l1", "model.language_model": None, "data.text": None, "data.features": ["size"]}
    trainer = Trainer(load_experiment(values, keys))
    loss = trainer.fit().val_loss
    gold = torch.tensor([[float(row["size"]), float(row["reds"])] for row in rows_of(values["data"]["val"])])
    assert loss == pytest.approx((trainer.model.eval()(gold[:, :1]) - gold).abs().mean().item())


def test_a_layer_that_the_model_lacks(make):
    with pytest.raises(InputError, match="has layers 0 to 2"):
        fit(make("probe"), {"model.layer": 3})


def test_a_probe_for_numbers_cannot_start_from_one_for_labels(make, tmp_path):
    values = make("probe")
    labelled = {"data.targets": "label", "model.criterion": "cross_entropy"}
    fit(values, labelled | {"output": tmp_path / "labels"})
    with pytest.raises(InputError, match="predicts labels, and the other numbers"):
        fit(values, {"train.init_from": tmp_path / "labels"})
