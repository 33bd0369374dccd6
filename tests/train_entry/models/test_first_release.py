"""Runs and models of podtrain 0.1.0 keep their meaning.

As a stand-in for that release, these runs are begun with a record in its format.
"""

import contextlib
import json
from pathlib import Path
from unittest import mock

import pytest
import torch
import transformers

from tests.support.cases import case
from tests.support.inference import printed
from tests.support.models.architectures import ARCHITECTURES, save_model
from tests.support.processes import write_experiment
from tests.support.training import fit, history, stop_at, teacher_logits
from train_entry import Trainer, load_experiment
from train_entry.runs.folder import RunRecord
from train_entry.runs.starting.identity import identify

WORDS = ["ada", "runs", "in", "paris"]


def first_release():
    def identify_as_format_1(*arguments):
        record = identify(*arguments).model_dump(exclude={"first_version"})
        record["identity"]["train.precision"] = "fp32"
        return RunRecord.model_validate(record | {"format": 1})

    return mock.patch("train_entry.runs.starting.admission.identify", identify_as_format_1)


def begun_by_the_first_release(values, overrides=None):
    with first_release():
        stop_at(values, 4, overrides)


def test_a_tagger_goes_on_reading_words_without_spaces_wherever_it_is_used(tmp_path):
    values = case("tagging", tmp_path, save_model(tmp_path / "model", "modernbert"))
    values["model"]["pooling"] = "first"
    begun_by_the_first_release(values)
    fit(values)
    folder = Path(values["output"], "model")
    inputs = transformers.AutoTokenizer.from_pretrained(folder)(WORDS, is_split_into_words=True, return_tensors="pt")
    logits = transformers.AutoModelForTokenClassification.from_pretrained(folder)(**inputs).logits[0]
    expected = logits[[inputs.word_ids().index(word) for word in range(4)]].softmax(-1).amax(-1).tolist()
    (tmp_path / "new.txt").write_text("\n".join(WORDS))
    for run, model in [(values["output"], None), (folder, None), (write_experiment(tmp_path, values), folder)]:
        (row,) = printed("predict", run, tmp_path / "new.txt", model)
        assert row["probability"] == pytest.approx(expected, abs=1e-5)
    with Trainer(load_experiment(values, {"train.init_from": folder, "output": tmp_path / "next"})) as trainer:
        assert trainer.task.adds_spaces


def test_a_run_keeps_the_shapes_that_it_began_with(tmp_path):
    values = case("classification", tmp_path, None)
    config = {"model_type": "nomic_bert", **ARCHITECTURES["nomic_bert"][1]}
    values["model"] = {"tokenizer": str(save_model(tmp_path / "model", "bert")), "config": config}
    begun_by_the_first_release(values)
    fit(values)
    assert json.loads(Path(values["output"], "model/config.json").read_text())["head_dim"] == 64


def test_a_run_keeps_the_length_that_it_inherited(make, tmp_path):
    fit(make("masked_lm"), {"data.max_length": 8, "train.epochs": 1, "output": tmp_path / "short"})
    values = make()
    begun_by_the_first_release(values, {"train.init_from": tmp_path / "short"})
    fit(values, {"train.init_from": tmp_path / "short"})
    assert sum(row["tokens"] for row in history(values["output"], "train")) <= 3 * 22 * 8
    assert transformers.AutoTokenizer.from_pretrained(f"{values['output']}/model").model_max_length == 8


def test_runs_that_space_words_differently_do_not_share_a_teachers_logits(make, tmp_path):
    tags = dict(enumerate(["O", "B-place", "B-person", "I-person"]))
    teacher = save_model(tmp_path / "teacher", "modernbert", "ForTokenClassification", id2label=tags)
    values, logits = make("tagging") | {"distill": {"teacher": str(teacher)}}, []
    for output, version in (("old", first_release()), ("new", contextlib.nullcontext())):
        overrides = {"output": tmp_path / output, "data.cache": tmp_path / "cache"}
        with version, Trainer(load_experiment(values, overrides)) as trainer:
            logits.append(teacher_logits(trainer))
    assert not torch.equal(*logits)
