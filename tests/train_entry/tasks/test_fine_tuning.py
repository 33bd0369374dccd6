"""Freezing, gradient checkpointing, starting from a run, and placing modules."""

import re
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

from tests.support.models.tiny import ARCHITECTURES
from tests.support.processes import on_ranks
from tests.support.training import checkpoint_tensors, fit, weights_of
from train_entry import InputError, Trainer, load_experiment
from train_entry.config.section import ModelPath
from train_entry.data.labels.label_set import Labels, LabelSet
from train_entry.models.packed_bert.encoder import can_pack
from train_entry.models.pipeline import apply_device_map

ENCODER = r"(bert|roberta|distilbert)\."
FROZEN = [
    ("encoder", ENCODER),
    ({"embeddings": True}, r".*\.embeddings\."),
    ({"layers": "0"}, r".*\.layer\.0\."),
    ({"layers": [0, 1], "embeddings": True}, r".*\.(embeddings|layer)\."),
    ({"bitfit": True}, ENCODER + r".*weight$"),
    ({"bitfit": True, "embeddings": True, "layers": 1}, ENCODER + r"(.*weight$|embeddings|.*layer\.1\.)"),
    (["encoder", "bitfit"], ENCODER),
]


def before_and_after(values, variants):
    found = []
    for overrides in variants:
        trainer = Trainer(load_experiment(values, overrides))
        before = weights_of(trainer.model)
        trainer.fit()
        found.append((before, weights_of(trainer.model)))
    return found


@pytest.mark.parametrize(
    "architecture",
    [name if name == "bert" else pytest.param(name, marks=pytest.mark.long) for name in ARCHITECTURES],
)
def test_frozen_weights_stay_and_the_others_move_on_two_processes(make, tmp_path, architecture):
    values = make("classification", architecture) | {"schedule": {}, "train": {"max_steps": 3, "batch_size": 8}}
    del values["data"]["val"]
    values["optimizer"]["weight_decay"] = 0.0  # which would move a weight that gets no gradient
    variants = [
        {"model.freeze": keys, "train.gradient_checkpointing": recompute, "output": str(tmp_path / f"{n}{recompute}")}
        for n, (keys, _) in enumerate(FROZEN)
        for recompute in (False, "all")
    ]
    first, second = on_ranks(2, before_and_after, values, variants)
    np.testing.assert_equal(first, second)
    for (_, frozen), (before, after), (_, recomputed) in zip(FROZEN, first[::2], first[1::2], strict=True):
        np.testing.assert_equal(recomputed, after)
        for name in before:
            if re.match(frozen, name):
                assert before[name].tobytes() == after[name].tobytes(), name
            elif not name.endswith(("key.bias", "k_lin.bias")):  # softmax ignores these, so their gradient is zero
                assert (before[name] != after[name]).any(), name


def test_gradient_checkpointing_keeps_fewer_activations(make, tmp_path):
    def kept(recompute):
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: sizes.append(t.numel()) or t, lambda t: t):
            fit(make(), {"train.gradient_checkpointing": recompute, "output": tmp_path / str(recompute)})
        return sum(sizes)

    assert kept("all") < kept(False) / 2


@pytest.mark.parametrize("task", ["classification", "tagging", "probe"])
def test_init_from_takes_the_weights_and_starts_a_new_optimizer(make, tmp_path, task):
    values = make(task)
    del values["data"]["val"]
    fit(values, {"model.criterion": "cross_entropy", "data.targets": "label"} if task == "probe" else {})
    if task == "probe":
        values = load_experiment(Path(values["output"], "experiment.yaml")).to_dict()
    else:
        del values["model"]["pretrained"]
    if task != "tagging":  # the labels are the earlier run's, even those that this data lacks
        train = Path(values["data"]["train"])
        train.write_text("".join(line for line in train.read_text().splitlines(True) if ",bird," not in line))
    trainer = Trainer(load_experiment(values, {"train.init_from": values["output"], "output": tmp_path / "second"}))
    np.testing.assert_equal(weights_of(trainer.model), load_file(Path(values["output"], "model/model.safetensors")))
    steps = trainer.fit().step
    stored = checkpoint_tensors(tmp_path / "second")
    assert {float(count) for name, count in stored.items() if name.endswith("step")} == {steps}


@pytest.mark.parametrize("first_label", ["cat", "eel"])
def test_init_from_refuses_labels_that_the_earlier_run_lacks_with_advice_that_works(make, tmp_path, first_label):
    values = make()
    fit(values)
    (tmp_path / "other.csv").write_text(f"text,label\na,{first_label}\nb,fish\n")
    other = {"output": tmp_path / "b", "data.train": tmp_path / "other.csv", "data.val": None}
    with pytest.raises(InputError, match=r"has '(eel|fish)'.*remove train\.init_from.*model\.pretrained"):
        fit(values, other | {"train.init_from": values["output"]})
    assert len(fit(values, other | {"model.pretrained": values["output"]})["classifier.bias"]) == 2


def written(labels):
    return LabelSet.as_written(dict.fromkeys(labels, 1))


def test_a_files_labels_match_a_models_by_name_case_or_index():
    labels = Labels(["NEGATIVE", "POSITIVE"])
    assert labels.matching(written({"positive", "mixed"}), by_index=True) == {"positive": "POSITIVE", "mixed": "mixed"}
    assert labels.matching(written({"1"}), by_index=True) == {"1": "POSITIVE"}
    assert Labels(["1", "2", "3"]).matching(written({"1", "2"}), by_index=True) == {"1": "1", "2": "2"}
    with pytest.raises(InputError, match="None of the data's labels"):
        labels.matching(written({"1", "2"}), by_index=True)


def test_indices_mean_nothing_for_labels_that_training_found(make, tmp_path):
    (tmp_path / "ids.csv").write_text("text,label\na,0\nb,1\n")
    with pytest.raises(InputError, match="None of the data's labels"):
        fit(make(), {"data.val": tmp_path / "ids.csv"})


def test_a_model_without_the_tasks_head_is_refused(make, tiny):
    trainer = Trainer(load_experiment(make("tagging")))
    trainer.close()
    for path in (tiny(), make("distillation")["distill"]["teacher"]):
        with pytest.raises(InputError, match="no trained head for tagging"):
            trainer.task.load_pretrained(ModelPath(str(path)))


def test_a_device_map_places_modules_by_the_first_regex_that_matches(make):
    """With torch's meta device as a stand-in for a second GPU."""
    trainer = Trainer(load_experiment(make()))
    trainer.close()
    assert can_pack(trainer.model, trainer.task.adaptations)
    apply_device_map(trainer.model, {r".*layer\.1": "meta", ".*": "cpu"}, torch.device("cpu"))
    for name, parameter in trainer.model.named_parameters():
        assert parameter.is_meta == (".layer.1." in name)
    with pytest.raises(InputError, match=r"'layers.9' places no module"):
        apply_device_map(trainer.model, {"layers.9": "cpu"}, torch.device("cpu"))


def test_a_model_with_a_device_map_is_not_packed(make):
    with Trainer(load_experiment(make(), {"train.device": {".*": "cpu"}})) as trainer:
        assert not can_pack(trainer.model, trainer.task.adaptations)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
def test_a_device_map_changes_no_result(make, tmp_path, device):
    keys = {"model.dropout": 0.0, "optimizer.type": "sgd"}
    spread_out = fit(make(), keys | {"train.device": {r".*layer\.1": device, ".*": "cpu"}, "output": tmp_path / "b"})
    for name, weights in fit(make(), keys | {"train.device": "cpu"}).items():
        np.testing.assert_allclose(spread_out[name], weights, atol=1e-4)
