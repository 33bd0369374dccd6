"""A run that release 0.2.0 began on data that is now refused, or read differently, goes on as it began."""

import json
from pathlib import Path

import pytest

from tests.support.data_sets import datasets
from tests.support.inference import printed
from tests.support.processes import podtrain, write_experiment
from tests.support.training import fit, outcome_of, stop_at
from train_entry import InputError, Trainer, load_experiment


def two_tag_columns(folder):
    sentence = "1\tada\tB-PER\tO\n2\tin\tO\tO\n3\tparis\tB-ORG\tB-LOC\n\n"
    (folder / "nested.tsv").write_text(sentence * 4)
    return folder / "nested.tsv"


def minus_one(folder):
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["no", "yes"]))
    rows = datasets.Dataset.from_dict({"text": ["bad", "cat", "good", "dog"], "label": [0, -1, 1, -1]}, features)
    rows.to_parquet(folder / "withheld.parquet")
    return folder / "withheld.parquet"


def begin_as_the_release(values):
    """A stand-in for that release: the same reading, with no trace of `data.lenient` in the run's records."""
    stop_at(values, 1, {"data.lenient": True})
    run = Path(values["output"])
    record = json.loads((run / "run.json").read_text())
    del record["identity"]["data.lenient"]
    record["identity"]["train.precision"] = "fp32"
    (run / "run.json").write_text(json.dumps(record | {"format": 1, "first_version": "0.2.0"}))
    (run / "experiment.yaml").write_text(load_experiment(values).to_yaml())


def experiment(make, task, file):
    return make(task) | {"data": {"train": str(file), "val": str(file)}, "train": {"epochs": 2, "batch_size": 2}}


@pytest.mark.parametrize(
    ("task", "write", "labels", "warning"),
    [
        ("tagging", two_tag_columns, ["B-LOC", "O"], "two columns hold tags"),
        ("classification", minus_one, ["no", "yes", "-1"], "2 training rows have the label '-1'"),
    ],
)
def test_a_stored_run_keeps_its_examples_and_says_so(make, tmp_path, messages, task, write, labels, warning):
    values = experiment(make, task, write(tmp_path))
    fit(values, {"data.lenient": True, "output": tmp_path / "unbroken"})
    begin_as_the_release(values)
    messages.clear()
    (trainer := Trainer(values)).fit()
    assert list(trainer.model.config.id2label.values()) == labels and warning in messages.text
    assert outcome_of(values["output"]) == outcome_of(tmp_path / "unbroken")
    assert printed("evaluate", values["output"]) == printed("evaluate", tmp_path / "unbroken")


def test_starting_it_again_does_not_keep_that_reading(make, tmp_path):
    begin_as_the_release(values := experiment(make, "tagging", two_tag_columns(tmp_path)))
    with pytest.raises(InputError, match="two columns hold tags"):
        Trainer(values, overwrite=True)


@pytest.mark.long
def test_the_command_resumes_it_on_two_processes(make, tmp_path):
    begin_as_the_release(values := experiment(make, "tagging", two_tag_columns(tmp_path)))
    assert "Resuming from step 1" in podtrain("run", write_experiment(tmp_path, values), "--procs", 2).stderr
    assert json.loads(Path(values["output"], "model/config.json").read_text())["label2id"] == {"B-LOC": 0, "O": 1}
