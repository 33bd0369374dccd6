"""What the labels in a file stand for, and the refusal of those that are probably no classes."""

import json

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.inference import printed
from tests.support.training import fit
from train_entry import InputError, Trainer, load_experiment
from train_entry.data.labels.label_set import Labels, LabelSet
from train_entry.tasks.description import describe_splits
from train_entry.tasks.registry import spec_of


def rows_file(folder, labels, name="train.jsonl", **more):
    rows = [{"text": f"cat {number}", "label": label} for number, label in enumerate(labels)]
    for column, cells in more.items():
        rows = [row | {column: cell} for row, cell in zip(rows, cells, strict=True)]
    (folder / name).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return str(folder / name)


def described(task="classification", **data):
    values = {"name": "a", "task": task, "model": {"pretrained": "a/model"}, "data": data}
    return describe_splits(spec_of(load_experiment(values)))


@pytest.mark.parametrize(
    ("labels", "counts", "warnings"),
    [
        (
            ["5.000", "5.00", "0.00", "0.000", "2.6", "2.60"],
            {"5.00": 2, "0.00": 2, "2.6": 2},
            ["same number", "regression"],
        ),
        (["3,7", "2", "7,3", "7"], {"3,7": 1, "2": 1, "7,3": 1, "7": 1}, ["data.multi_label"]),
        (["joy|fear", "joy", "fear"], {"joy|fear": 1, "joy": 1, "fear": 1}, ["data.multi_label"]),
        ([0, 1, 2, -1], {"0": 1, "1": 1, "2": 1, "-1": 1}, ["data.unlabelled"]),
        (list(range(12)), dict.fromkeys(map(str, range(12)), 1), ["nearly every row has its own"]),
        (["Good", "good", "bad"], {"Good": 1, "good": 1, "bad": 1}, ["differ only in letter case"]),
        (["good.", "good", "bad"], {"good.": 1, "good": 1, "bad": 1}, ["a full stop"]),
        (["+", "-"], {"+": 1, "-": 1}, []),
        ([-1, 0, 1, 1], {"1": 2, "-1": 1, "0": 1}, []),
        ([-2, -1, 0, 1, 2], dict.fromkeys(["-2", "-1", "0", "1", "2"], 1), []),
        (["01", "001", "1"], {"01": 1, "001": 1, "1": 1}, []),
        (["Arts, culture", "Sport"], {"Arts, culture": 1, "Sport": 1}, []),
    ],
)
def test_labels_are_counted_and_suspect_ones_are_refused_until_they_are_listed(
    tmp_path, messages, labels, counts, warnings
):
    file = rows_file(tmp_path, labels)
    assert described(train=file, lenient=bool(warnings))["train"]["labels"] == counts
    assert len(messages.messages) == len(warnings)
    assert all(warning in message for warning, message in zip(warnings, messages.messages, strict=True))
    if warnings:
        with pytest.raises(InputError, match=f"{warnings[-1]}.*data.label_names"):
            described(train=file)
        assert len(described(train=file, label_names=list(map(str, labels)))["train"]["labels"]) == len(labels)


def test_marked_rows_are_left_out_of_training_and_kept_for_predicting(tmp_path, messages):
    file = rows_file(tmp_path, [0, -1, 1, "", 0, -1], part=["train"] * 4 + ["val", "test"])
    found = described(train=file, unlabelled=[-1, ""], split_column="part")
    assert [(facts["rows"], facts["labels"]) for facts in found.values()] == [
        (2, {"0": 1, "1": 1}),
        (1, {"0": 1}),
        (1, {}),
    ]
    assert f"2 rows have no label (data.unlabelled), and are left out; the first is {file}:2" in messages.text


@pytest.mark.parametrize(
    ("name", "content"),
    [("names.txt", "\ufeffneg\r\npos \r\nmixed\r\n\r\n"), ("names.json", '["neg", "pos", "mixed"]')],
)
def test_label_names_come_from_a_file(tmp_path, name, content):
    (tmp_path / name).write_text(content)
    found = described(train=rows_file(tmp_path, [1, 0, "pos"]), label_names=str(tmp_path / name))["train"]
    assert found["labels"] == {"pos": 2, "neg": 1} and found["sample"][0] == {"text": "cat 0", "labels": ["pos"]}


@pytest.mark.parametrize(
    ("labels", "names", "message"),
    [
        ([1, 2], ["neg", "pos"], "none for the label '2'"),
        ([0, 1, -1], ["neg", "pos"], "data.unlabelled"),
        ([0, 1], [1, 2], "none for the label '0'"),
        ([0, 1], ["a", "b", "a"], "'a' is there twice"),
    ],
)
def test_label_names_must_fit_the_training_data(tmp_path, labels, names, message):
    with pytest.raises(InputError, match=message):
        described(train=rows_file(tmp_path, labels), label_names=names)


def test_integer_tags_give_entity_scores_once_they_are_named(make, tmp_path):
    (tmp_path / "t.jsonl").write_text(json.dumps({"tokens": ["ada", "alan", "in", "paris"], "tags": [1, 2, 0, 3]}))
    keys = {"data.train": tmp_path / "t.jsonl", "data.val": tmp_path / "t.jsonl", "validation.metric": "f1"}
    values = make("tagging") | {"train": {"max_steps": 15}, "validation": {"every_steps": 15}}
    with pytest.raises(InputError, match=r"data\.label_names"):
        fit(values, keys)
    names = ["O", "B-PER", "I-PER", "B-LOC", "I-LOC"]
    trainer = Trainer(load_experiment(values, keys | {"data.label_names": names}))
    assert trainer.fit().metrics["f1/PER"] == 1 and list(trainer.model.config.id2label.values()) == names


def with_class_labels(path, labels, names):
    features = {"label": {"names": names, "_type": "ClassLabel"}}
    table = pyarrow.table({"text": ["good" if label else "bad" for label in labels], "label": labels})
    metadata = {"huggingface": json.dumps({"info": {"features": features}})}
    pyarrow.parquet.write_table(table.replace_schema_metadata(metadata), path)
    return path


@pytest.mark.parametrize(
    ("task", "keys"), [("classification", {}), ("probe", {"data.targets": "label", "model.criterion": "cross_entropy"})]
)
def test_a_files_own_names_are_used_and_other_files_may_give_their_numbers(make, tmp_path, task, keys):
    values = make(task) | {"train": {"max_steps": 40}, "validation": {"every_steps": 40}}
    train = with_class_labels(tmp_path / "t.parquet", [0, 1], ["worse", "better"])
    (tmp_path / "numbers.csv").write_text("text,label\ngood,1\nbad,0\n")
    fit(values, keys | {"data.train": train, "data.val": tmp_path / "numbers.csv"})
    assert [row["prediction"] for row in printed("predict", values["output"])] == ["better", "worse"]
    assert printed("evaluate", values["output"])[0]["accuracy"] == 1
    reordered = with_class_labels(tmp_path / "r.parquet", [0, 1], ["better", "worse"])
    assert printed("evaluate", values["output"], reordered)[0]["accuracy"] == 0


def test_a_model_whose_labels_are_numbers_still_takes_a_file_that_names_them(make, tmp_path):
    values = make() | {"train": {"max_steps": 40}, "validation": {"every_steps": 40}}
    (tmp_path / "numbers.csv").write_text("text,label\ngood,1\nbad,0\n")
    fit(values, {"data.train": tmp_path / "numbers.csv", "data.val": None})
    named = with_class_labels(tmp_path / "t.parquet", [0, 1], ["worse", "better"])
    assert printed("evaluate", values["output"], named)[0]["accuracy"] == 1


@pytest.mark.parametrize(
    ("stored", "counts"), [(["neg", "Pos"], {"pos": 2, "neg": 1}), (["class_0", "class_1"], {"neg": 2, "pos": 1})]
)
def test_given_names_rename_a_files_own_but_never_swap_them(tmp_path, stored, counts):
    train = with_class_labels(tmp_path / "t.parquet", [0, 1, 1], stored)
    assert described(train=str(train), label_names=["pos", "neg"])["train"]["labels"] == counts


def test_numbers_are_not_taken_for_declared_names_that_are_integers():
    labels = Labels(["1", "2"], are_declared=True)
    assert labels.matching(LabelSet.as_written({"0": 1, "1": 1}), False) == {"0": "1", "1": "2"}
    assert labels.matching(LabelSet.as_written({"1": 1, "2": 1}), False) == {"1": "1", "2": "2"}
    with pytest.raises(InputError, match="may be names of the model's"):
        labels.matching(LabelSet.as_written({"1": 1}), False)


def test_a_file_with_only_marked_rows_cannot_be_scored(make, tmp_path):
    with Trainer(load_experiment(make(), {"data.unlabelled": -1})) as trainer:
        with pytest.raises(InputError, match="all marked as having no label, use predict"):
            trainer.evaluate(rows_file(tmp_path, [-1, -1]))
        assert len(trainer.predict(rows_file(tmp_path, [-1, -1]))) == 2


def test_a_mark_of_no_label_is_not_scored_as_an_error(make, tmp_path):
    files = {"data.train": rows_file(tmp_path, [0, 1]), "data.val": rows_file(tmp_path, [0, -1], "val.jsonl")}
    with pytest.raises(InputError, match=r"'-1' was not seen in training.*data\.unlabelled"):
        fit(make(), files)


def test_a_workbooks_formulas_without_a_value_are_not_trained_on_in_silence(tmp_path, messages):
    book = openpyxl.Workbook()
    for row in (["text", "label"], ["good", "a"], ['=A2&"!"', "b"]):
        book.active.append(row)
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"t\.xlsx:3: an input is a formula, and no value was saved"):
        described(train=str(tmp_path / "t.xlsx"))
    book.active["A3"] = None
    book.save(tmp_path / "t.xlsx")
    assert described(train=str(tmp_path / "t.xlsx"))["train"]["rows"] == 2
    assert "t.xlsx:3: 1 rows have an empty input" in messages.text
    book.active.append(["bad", "#N/A"])
    book.save(tmp_path / "t.xlsx")
    with pytest.raises(InputError, match=r"t\.xlsx:4: label holds the error #N/A"):
        described(train=str(tmp_path / "t.xlsx"))


def test_columns_are_named_by_number_without_a_header(tmp_path):
    (tmp_path / "t.tsv").write_text("a\t1\tgood soup\nb\t0\tbad soup\n")
    found = described(train=str(tmp_path / "t.tsv"), header=False, text=2, label=1)["train"]
    assert found["sample"] == [{"text": "good soup", "labels": ["1"]}, {"text": "bad soup", "labels": ["0"]}]


def test_held_out_rows_that_are_also_in_training_are_counted(tmp_path, messages):
    (tmp_path / "val.csv").write_text("text,label\ncat 1,a\ndog,b\ncat 1,b\ncat 0,a\n")
    found = described(train=rows_file(tmp_path, ["a", "b", "a"]), val=str(tmp_path / "val.csv"))
    assert found["val"]["also_in_train"] == 3 and "3 of the 4 val rows are also in the training data" in messages.text
