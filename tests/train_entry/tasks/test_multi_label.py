"""`data.multi_label`: its ways to be written, its metrics against scikit-learn, and the head's first bias."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
import transformers
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

from tests.support.inference import printed
from tests.support.processes import on_ranks
from tests.support.shared import shared_path
from tests.support.training import fit, history
from train_entry import InputError, Trainer, load_experiment
from train_entry.data.labels.multi_label import labels_in_cell
from train_entry.data.tables.rows import Row
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.registry import spec_of

EXPECTED = [["cat", "dog"], [], ["bird"], ["dog"]]
NAMES = {"label_names": ["cat", "dog", "bird"]}
SHAPES = {
    "commas.tsv": ("text\tlabel\na\tcat, dog\nb\t\nc\tbird\nd\tdog,dog\n", {}),
    "bars.csv": ("\ufeffText;Label\r\na;cat|dog\r\nb;\r\nc;bird\r\nd;dog|\r\n", {}),
    "spaces.csv": ("text,label\na,cat dog\nb,\nc,bird\nd,dog\n", {"label_separator": " "}),
    "pandas.csv": ("text,label\na,\"['cat', 'dog']\"\nb,[]\nc,['bird']\nd,['dog']\n", {}),
    "numpy.csv": ("text,label\na,['cat' 'dog']\nb,[]\nc,['bird']\nd,[dog]\n", {}),
    "numbers.csv": ('text,label\na,[0 1]\nb,[]\nc,2\nd,"[1]"\n', NAMES),
    "flags.csv": ('text,label\na,[1. 1. 0.]\nb,"[0, 0, 0]"\nc,"0,0,1"\nd,"[false, true, false]"\n', NAMES),
    "columns.csv": ("text,cat,dog,bird\na,1,TRUE,0\nb,0,0,no\nc,0,0,1.0\nd,0,1,0\n", {"label": ["cat", "dog", "bird"]}),
    "numbered.csv": ("a,1,1,0\nb,0,0,0\nc,0,0,1\nd,0,1,0\n", {"header": False, "text": 0, "label": [1, 2, 3]} | NAMES),
    "lists.jsonl": ("".join(json.dumps({"text": "a", "label": each or None}) + "\n" for each in EXPECTED), {}),
}


def labels_read(make, file, **keys):
    values = make("multi_label")
    values["data"] = {"train": str(file), "multi_label": True} | keys
    spec = spec_of(load_experiment(values))
    train = spec.splits().train
    names = label_set(spec, train).names
    return [[names[label] for label in spec.gold(example)] for example in train]


@pytest.mark.parametrize("name", SHAPES)
def test_each_way_to_write_several_labels_gives_the_same(make, tmp_path, name):
    content, keys = SHAPES[name]
    (tmp_path / name).write_bytes(content.encode())
    assert labels_read(make, tmp_path / name, **keys) == EXPECTED


def test_so_do_parquet_and_fasttext(make, tmp_path):
    pyarrow.parquet.write_table(pyarrow.table({"text": list("abcd"), "label": EXPECTED}), tmp_path / "a.parquet")
    assert labels_read(make, tmp_path / "a.parquet") == EXPECTED
    (tmp_path / "a.txt").write_text("__label__cat __label__dog a\n__label__bird c\n")
    assert labels_read(make, tmp_path / "a.txt") == [["cat", "dog"], ["bird"]]


def test_the_shared_case_has_three_labels(make):
    found = labels_read(make, shared_path("inputs/several-labels/train.tsv"))
    assert found == [["3", "7"], ["2"], ["7", "3"], ["7"], ["3"]]


@given(st.lists(st.text("abé- ", min_size=1).map(str.strip).filter(bool), unique=True), st.sampled_from(",;|"))
def test_a_joined_or_printed_list_gives_its_labels_back(labels, separator):
    for cell in (separator.join(labels), repr(labels), json.dumps(labels), labels):
        assert labels_in_cell(Row("a", 1, {"label": cell}, {"label": "label"}), "label", None) == labels


@pytest.mark.parametrize(
    ("content", "keys", "message"),
    [
        ("text\tlabel\na\tarts, culture|sport\n", {}, r":2: .*data\.label_separator"),
        ("text\tlabel\na\t[1, 1]\n", {}, r":2: .*a 0 or a 1 for each of two labels"),
        ("text\tx\ty\na\t1\t0.3\n", {"label": ["x", "y"]}, r":2: y must be 0 or 1"),
        ("text\tlabel\na\t\nb\t\n", {}, "No row has a label in label"),
        ("text\tx\ty\na\t1\t0\n", {"label": ["x", "y"], "multi_label": False}, r"data\.label: .*set data\.multi_label"),
    ],
)
def test_what_is_unclear_is_refused(make, tmp_path, content, keys, message):
    (tmp_path / "a.tsv").write_text(content)
    with pytest.raises(InputError, match=message):
        labels_read(make, tmp_path / "a.tsv", **keys)


def test_test_rows_whose_labels_are_withheld_are_predicted_and_not_scored(make, tmp_path):
    (tmp_path / "a.csv").write_text("text,label,split\na,cat|dog,train\nb,,train\nc,dog,val\nd,,test\n")
    values = make("multi_label")
    values["data"] = {"train": str(tmp_path / "a.csv"), "multi_label": True, "split_column": "split"}
    trainer = Trainer(values)
    trainer.fit()
    assert len(trainer.predict("test")) == 1
    with pytest.raises(InputError, match="No row has a label"):
        trainer.evaluate("test")


def test_numbers_that_spaces_separate_are_refused(make, tmp_path):
    (tmp_path / "a.csv").write_text("text,label\na,3 7\nb,2\n")
    with pytest.raises(InputError, match=r'data\.label_separator: " "'):
        labels_read(make, tmp_path / "a.csv")


@pytest.mark.parametrize(
    ("write", "names"),
    [("|".join, ["Science", "Fiction", "Science Fiction"]), (repr, ["C", "C++", "C/C++", "24 7"])],
)
def test_a_label_may_be_made_of_others(make, tmp_path, write, names):
    rows = [names[:2], names[2:]]
    (tmp_path / "a.tsv").write_text("text\tlabel\n" + "".join(f"a\t{write(row)}\n" for row in rows))
    assert labels_read(make, tmp_path / "a.tsv") == rows


def scores_on_ranks(values):
    return Trainer(values).fit().metrics


@pytest.mark.parametrize("task", ["multi_label", pytest.param("multi_label_probe", marks=pytest.mark.long)])
def test_the_scores_are_scikit_learns_with_a_label_that_training_lacks(make, tmp_path, task):
    values = make(task, val=40)
    values["model"]["threshold"], values["validation"] = 0.3, {"batch_size": 6, "every_steps": 9}
    with (tmp_path / "val.jsonl").open("a") as file:
        print(json.dumps({"text": "a red cat", "label": ["fish", "cat"]}), file=file)
    scores = on_ranks(2, scores_on_ranks, values)[1]

    names, rows = ["bird", "cat", "dog", "fish"], printed("predict", values["output"])
    gold, chosen = (np.array([[name in row[key] for name in names] for row in rows]) for key in ("label", "prediction"))
    probabilities = np.array([list(row["probabilities"].values()) for row in rows])
    assert np.array_equal(chosen[:, :3], probabilities >= 0.3) and 0 < chosen.sum() < chosen.size
    expected = {f"{kind}_f1": metrics.f1_score(gold, chosen, average=kind) for kind in ("micro", "macro")}
    expected |= {f"f1/{name}": metrics.f1_score(gold[:, at], chosen[:, at]) for at, name in enumerate(names[:3])}
    expected |= {"accuracy": metrics.accuracy_score(gold, chosen)}
    assert scores == pytest.approx(expected | {"loss": metrics.log_loss(gold[:, :3].ravel(), probabilities.ravel())})
    (report,) = printed("evaluate", values["output"], report=True)
    assert [each["recall"] for each in report["report"].values()] == list(
        metrics.recall_score(gold, chosen, average=None)
    )


def test_a_pipeline_gives_the_same_probabilities(make):
    values = make("multi_label")
    fit(values)
    pipeline = transformers.pipeline("text-classification", f"{values['output']}/model", top_k=None, device="cpu")
    for row in printed("predict", values["output"]):
        theirs = {each["label"]: each["score"] for each in pipeline([row["text"]])[0]}
        assert row["probabilities"] == pytest.approx(theirs, abs=1e-5)
    assert "micro_f1" in history(values["output"], "val")[0]


def test_a_new_head_starts_at_the_log_odds_and_a_trained_one_is_kept(make, tmp_path):
    values = make("multi_label")
    del values["model"]["class_weights"]
    rows = [json.loads(line)["label"] for line in (tmp_path / "train.jsonl").read_text().splitlines()]
    with Trainer(values) as trainer:
        shares = [np.mean([name in row for row in rows]) for name in ("bird", "cat", "dog")]
        assert trainer.model.classifier.bias.sigmoid().tolist() == pytest.approx(shares)
        trainer.fit()
        trainer.load_best()
    again = load_experiment(values, {"model.pretrained": f"{values['output']}/model", "output": tmp_path / "again"})
    with Trainer(again) as second:
        assert second.model.classifier.bias.equal(trainer.model.classifier.bias)
