"""Rows that are no examples: those without a label, totals, and those that a data set's card leaves out."""

import pytest

from tests.support.data_sets import datasets, write_repository
from train_entry import InputError, load_experiment
from train_entry.tasks.labels.reading import label_set
from train_entry.tasks.registry import spec_of

CLASSES = datasets.ClassLabel(names=["no", "yes"])
SCORES = "text,score\nfine,1.5\ndull,2\ngood,4\npoor,1\ngreat,5\nodd,2.5\n"


def read(path, task="classification", **data):
    model = {"language_model": "a/model"} if task == "probe" else {"pretrained": "a/model"}
    spec = spec_of(load_experiment({"name": "a", "task": task, "model": model, "data": {"train": str(path)} | data}))
    return spec, list(spec.read(spec.data_keys.train))


def texts(path, task="classification", **data):
    return [example.row.cells["text"] for example in read(path, task, **data)[1]]


def saved(folder, content):
    (folder / "t.csv").write_text(content)
    return folder / "t.csv"


@pytest.mark.parametrize("form", ["parquet", "folder", "card"])
def test_rows_with_minus_one_in_a_class_label_are_left_out_and_counted(tmp_path, messages, form):
    features = datasets.Features(text=datasets.Value("string"), label=CLASSES)
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c", "d"], "label": [0, -1, 1, -1]}, features)
    path = tmp_path / form
    if form == "card":
        write_repository(path, [], {"dataset_info": {"features": features._to_yaml_list()}})
        rows.to_csv(path / "train.csv")
    else:
        (rows.to_parquet if form == "parquet" else rows.save_to_disk)(path)
    spec, examples = read(path)
    assert [example.text for example in examples] == ["a", "c"]
    assert label_set(spec, spec.splits().train).counts == {"no": 1, "yes": 1}
    assert "2 rows have no label (-1 in a ClassLabel column), and are left out" in messages.text
    assert len(spec.read(spec.data_keys.train, labelled=False)) == 4
    assert texts(path, lenient=True) == ["a", "b", "c", "d"]


def test_minus_one_is_no_tag_no_score_and_none_of_several_labels(tmp_path):
    columns = {"text": ["a", "b"], "tokens": [["a"], ["b"]], "tags": [[-1], [1]], "label": [-1, 1]}
    string = datasets.Value("string")
    features = datasets.Features(text=string, tokens=datasets.List(string), tags=datasets.List(CLASSES), label=CLASSES)
    datasets.Dataset.from_dict(columns, features).to_parquet(path := tmp_path / "t.parquet")
    assert texts(path, "tagging") == texts(path, label="tags", multi_label=True) == ["b"]
    assert texts(path, "regression", targets="label") == texts(path, "probe", text="text", targets="label") == ["b"]


def repository(folder, options):
    write_repository(folder, [], {"configs": [{"config_name": "default", "data_files": "train.*"} | options]})
    rows = datasets.Dataset.from_dict({"text": ["a", "b", "c"], "label": [0, 1, 1]})
    rows.to_parquet(folder / "train.parquet") if "filters" in options else rows.to_csv(folder / "train.csv")
    return folder


@pytest.mark.parametrize(
    "options", [{"filters": [["label", "==", 1]]}, {"skiprows": [1]}, {"nrows": 2}, {"comment": "c"}], ids=str
)
def test_a_card_that_changes_the_rows_is_refused_and_its_remedy_works(tmp_path, options):
    folder = repository(tmp_path / "clone", options)
    with pytest.raises(InputError, match=f"README.md sets {next(iter(options))}, .*save_to_disk"):
        texts(folder)
    loaded = datasets.load_dataset(str(folder), cache_dir=str(tmp_path / "cache"))
    loaded.save_to_disk(tmp_path / "saved")
    assert texts(tmp_path / "saved") == list(loaded["train"]["text"]) != ["a", "b", "c"]


def test_a_card_may_say_what_podtrain_does_anyway_or_the_experiment_says_too(tmp_path):
    usual = {"sep": ",", "header": 0, "skiprows": None, "encoding": "UTF-8", "description": "Letters"}
    assert texts(repository(tmp_path / "usual", usual)) == ["a", "b", "c"]
    folder = repository(tmp_path / "czech", {"encoding": "cp1250"})
    with pytest.raises(InputError, match=r"Say the same in data\.encoding"):
        texts(folder)
    assert texts(folder, encoding="cp1250") == ["a", "b", "c"]


@pytest.mark.parametrize("task", ["regression", "probe"])
@pytest.mark.parametrize(
    "ending", ["Total,16\n", "TOTAL:,9\n", "Average,2.67\n", ",16\n", "Összesen,16\n", "Subtotal,16\nnice,3\n"]
)
def test_a_row_of_totals_is_refused(tmp_path, task, ending):
    with pytest.raises(InputError, match=r"t\.csv:8: this row is a total of those above it"):
        texts(saved(tmp_path, SCORES + ending), task, text="text", targets="score")


@pytest.mark.parametrize(
    "ending", ["total,3\nnice,3\n", "average,2\n", "Average,2.67\nnice,3\n", "total rubbish,1\n", "superb,15\n"]
)
def test_a_text_that_only_looks_like_a_total_is_an_example(tmp_path, ending):
    content = SCORES + ending
    assert len(texts(saved(tmp_path, content), "regression", targets="score")) == content.count("\n") - 1


def test_a_count_of_the_rows_is_no_class(tmp_path):
    assert texts(saved(tmp_path, "text,label\na,0\nb,1\nTotal,1\n")) == ["a", "b", "Total"]
    with pytest.raises(InputError, match=r"t\.csv:4: this row is a total"):
        texts(saved(tmp_path, "text,label\na,x\nb,y\nTotal,2\n"))


@pytest.mark.parametrize(("task", "keys"), [("classification", {}), ("regression", {"targets": "label"})])
def test_a_text_column_that_is_empty_throughout_is_refused(tmp_path, task, keys):
    with pytest.raises(InputError, match=r"t\.csv: the column 'text' is empty in every row.*are: review, label"):
        texts(saved(tmp_path, "text,review,label\n,fine,0\n ,dull,1\n"), task, **keys)
    assert texts(saved(tmp_path, "text,label\n,0\ndull,1\n"), task, **keys) == ["", "dull"]
