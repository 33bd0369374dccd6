"""The scores of labels and numbers against scikit-learn and SciPy, class weights, and the controls."""

import csv
from collections import Counter

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics
from sklearn.utils.class_weight import compute_class_weight

from tests.support.inference import printed
from tests.support.processes import on_ranks
from tests.support.shared import shared_path
from tests.support.training import encoded, fit, history
from train_entry import Draw, InputError, Trainer, load_experiment
from train_entry.data.labels.label_set import Labels
from train_entry.tasks.labels import metrics as label_metrics


@pytest.mark.filterwarnings("ignore")
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3)), min_size=1, max_size=30))
def test_matthews_correlation_the_report_and_the_matrix(pairs):
    statistics, (gold, predicted) = {"confusion": Counter(pairs)}, zip(*pairs, strict=True)
    assert label_metrics.class_scores(statistics)["mcc"] == pytest.approx(metrics.matthews_corrcoef(gold, predicted))
    found = label_metrics.class_report(statistics, Labels(list("0123")))
    assert found["confusion"] == metrics.confusion_matrix(gold, predicted).tolist()
    theirs = metrics.classification_report(gold, predicted, output_dict=True)
    for label, scores in found["report"].items():
        assert list(scores.values()) == pytest.approx(list(theirs[label].values()))


@pytest.mark.parametrize("task", ["probe", "regression"])
def test_a_report_is_refused_for_a_run_that_predicts_numbers(make, task):
    values = make(task)
    Trainer(load_experiment(values, {"train.epochs": 1})).fit()
    with pytest.raises(InputError, match="--report: this task chooses no labels"):
        printed("evaluate", values["output"], report=True)


def last_scores(values):
    return Trainer(values).fit().metrics


@pytest.mark.parametrize("task", ["regression", pytest.param("probe", marks=pytest.mark.long)])
def test_the_scores_of_numbers_on_three_processes(make, task):
    values = make(task, val=30) | {"validation": {"batch_size": 4, "every_steps": 9}}
    scores, rows = on_ranks(3, last_scores, values)[2], printed("predict", values["output"])
    columns = ["size", "reds"]  # both have many ties
    gold = np.array([[float(row[name]) for name in columns] for row in rows])
    predicted = np.array([[row["prediction"][name] for name in columns] for row in rows])
    expected = {"mse": metrics.mean_squared_error, "mae": metrics.mean_absolute_error, "r2": metrics.r2_score}
    expected = {name: score(gold, predicted) for name, score in expected.items()}
    for name, correlation in (("pearson", stats.pearsonr), ("spearman", stats.spearmanr)):
        each = {f"{name}_{column}": correlation(gold[:, at], predicted[:, at])[0] for at, column in enumerate(columns)}
        expected |= each | {name: np.mean(list(each.values()))}
    assert scores == pytest.approx(expected | {"loss": expected["mse"]}, abs=1e-5)


@pytest.mark.parametrize("targets", [["size"], ["size", "reds"]])
def test_a_pipeline_gives_a_regressions_numbers(make, targets):
    values = make("regression")
    fit(values, {"data.targets": targets})
    pipeline = transformers.pipeline("text-classification", f"{values['output']}/model", top_k=None, device="cpu")
    for row in printed("predict", values["output"]):
        theirs = pipeline([{"text": row["text"], "text_pair": row["label"]}])[0]
        assert row["prediction"] == pytest.approx({each["label"]: each["score"] for each in theirs}, abs=1e-5)


@pytest.mark.parametrize("task", ["regression", "probe"])
def test_the_shared_pairs_train(make, task):
    values, file = make(task), str(shared_path("inputs/pair-regression/train.tsv"))
    values["data"] = {"train": file, "val": file, "text": "first", "text_pair": "second", "targets": "score"}
    trainer = Trainer(values)
    trainer.fit()
    same, other = trainer.predict([("a cat", "a cat"), ("a cat", "a dog")])
    assert len(encoded(trainer, "train")) == 5 and same["prediction"]["score"] != other["prediction"]["score"]


def test_a_probe_sees_both_vectors_of_a_pair_their_distance_and_their_product(make, tmp_path):
    def vectors(name, **keys):
        with Trainer(load_experiment(make("probe"), {"output": tmp_path / name} | keys)) as trainer:
            return trainer.task.batch(encoded(trainer, "val"), Draw(np.arange(7))).inputs

    first, second = vectors("first"), vectors("second", **{"data.text": "label"})
    expected = torch.cat([first, second, (first - second).abs(), first * second], 1)
    torch.testing.assert_close(vectors("pair", **{"data.text_pair": "label"}), expected)


@pytest.mark.parametrize("weights", ["balanced", {"cat": 3, "bird": 0}])
def test_class_weights_shape_the_training_loss_alone(make, tmp_path, weights):
    values = make() | {"train": {"max_steps": 1, "batch_size": 22}, "schedule": {}, "optimizer": {"lr": 1e-12}}
    values["model"] |= {"dropout": 0.0, "class_weights": weights}
    values["data"]["val"] = values["data"]["train"]
    trainer = Trainer(values)
    trainer.fit()
    batch = trainer.task.batch(encoded(trainer, "val"), Draw(np.arange(22)))
    losses = torch.nn.functional.cross_entropy(
        trainer.task.forward(trainer.model, batch), batch.labels, reduction="none"
    )
    gold = batch.labels.numpy()
    by_label = compute_class_weight("balanced", classes=np.arange(3), y=gold) if weights == "balanced" else [0, 3, 1]
    expected = [np.mean(losses.detach().numpy() * np.array(by_label)[gold]), losses.mean().item()]
    assert [row["loss"] for row in history(values["output"])] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    ("task", "changes", "message"),
    [
        ("classification", {"model.class_weights": {"cats": 2}}, "has no label 'cats'. Did you mean 'cat'"),
        ("classification", {"model.threshold": 0.2}, r"model\.threshold: .*data\.multi_label"),
        ("classification", {"model.control": "mean"}, "predicts labels. Use majority"),
        ("probe", {"model.class_weights": "balanced"}, "predicts numbers"),
        ("regression", {"model.control": "majority"}, "predicts numbers. Use mean"),
        ("regression_with_lora", {"model.control": "random_encoder"}, "must not be random"),
    ],
)
def test_keys_that_do_not_fit_are_refused(make, task, changes, message):
    with pytest.raises(InputError, match=message):
        fit(make(task), changes)


def column(values, name):
    with open(values["data"]["train"], newline="") as file:  # noqa: PTH123
        return [row[name] for row in csv.DictReader(file)]


@pytest.mark.parametrize("task", ["probe", "regression"])
def test_the_mean_control_predicts_the_training_mean_in_one_step(make, task):
    values = make(task)
    trainer = Trainer(load_experiment(values, {"model.control": "mean"}))
    assert trainer.fit().step == 1
    means = {name: np.mean(list(map(float, column(values, name)))) for name in ("size", "reds")}
    assert [row["prediction"] for row in printed("predict", values["output"])] == [pytest.approx(means)] * 7


@pytest.mark.parametrize(("task", "label"), [("classification", "cat"), ("tagging", "O")])
def test_the_majority_control_predicts_the_commonest_label(make, task, label):
    values = make(task)
    fit(values, {"model.control": "majority"})
    assert set(np.hstack([row["prediction"] for row in printed("predict", values["output"])])) == {label}


@pytest.mark.parametrize("task", ["tagging", "multi_label", "regression", "multi_label_probe"])
def test_shuffling_moves_the_training_labels_and_keeps_their_counts_and_those_of_validation(make, tmp_path, task):
    def targets(control):
        changes = {"model.control": control, "output": tmp_path / str(control)}
        with Trainer(load_experiment(make(task), changes)) as trainer:
            splits = [encoded(trainer, split) for split in ("train", "val")]
            batches = [trainer.task.batch(data, Draw(np.arange(len(data)))) for data in splits]
        return [each.labels.tolist() for each in batches]

    (train, val), (true_train, true_val) = targets("shuffled_labels"), targets(None)
    assert val == true_val and train != true_train and sorted(train) == sorted(true_train)


@pytest.mark.parametrize(("task", "keys"), [("probe", {}), ("tagging", {"model.freeze": "encoder", "model.layer": 1})])
def test_a_random_encoder_follows_the_seed_and_is_the_same_when_the_model_is_loaded(make, tmp_path, task, keys):
    def features(name, **changes):
        shared = {"output": tmp_path / name, "data.cache": tmp_path / "cache"}
        trainer = Trainer(load_experiment(make(task), keys | shared | changes))
        trainer.fit()
        if task == "tagging":
            return trainer.model.bert.encoder.layer[0].output.dense.weight
        return trainer.task.batch(encoded(trainer, "val"), Draw(np.arange(7))).inputs

    control = {"model.control": "random_encoder"}
    pretrained, first, second = features("pretrained"), features("1", **control), features("2", seed=4, **control)
    assert not (torch.allclose(first, pretrained) or torch.allclose(first, second))
    best = min(row["loss"] for row in history(tmp_path / "1", "val"))
    assert printed("evaluate", tmp_path / "1")[0]["loss"] == pytest.approx(best)
