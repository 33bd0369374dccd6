"""The keys of `data.sources`, and the places that a source's files travel to."""

import json

import jsonschema
import pandas as pd
import pytest
import yaml

from launcher.actions.checking.schema import experiment_schema
from launcher.actions.submitting.uploads import plan_upload, with_uploads
from train_entry import DataSection, InputError, StreamingTask, Task, load_experiment
from train_entry.config.reading import read_document
from train_entry.data.mixing.plan import shares_of
from train_entry.loading import build_experiment
from train_entry.runs.starting.identity import changed_keys, identify
from train_entry.storage import Location
from train_entry.tasks.registry import spec_of

FILE = """\
name: mix
task: classification
model: {config: {model_type: bert}, tokenizer: ./tokenizer}
data:
  text: body
  val_fraction: 0.5
  sources:
    reviews:
      train: reviews.csv
      weight: 3
    mails:
      train: mails.csv
      val: mails.csv
      test: mails.csv
      text: subject
"""


@pytest.fixture
def file(tmp_path):
    (tmp_path / "tokenizer").mkdir()
    (tmp_path / "tokenizer/tokenizer.json").write_text("{}")
    (tmp_path / "reviews.csv").write_text("body,label\n" + "good,yes\nbad,no\nfine,yes\npoor,no\n" * 2)
    (tmp_path / "mails.csv").write_text("subject,label\nhello,ham\nwin,spam\n")
    (tmp_path / "mix.yaml").write_text(FILE)
    return tmp_path / "mix.yaml"


def test_a_source_inherits_the_keys_that_it_does_not_set(file):
    experiment = load_experiment(file)
    reviews, mails = map(experiment.data.of_source, ("reviews", "mails"))
    assert (reviews.text, reviews.val_fraction, reviews.train.url) == ("body", 0.5, str(file.parent / "reviews.csv"))
    assert (mails.text, mails.val_fraction, mails.val.split) == ("subject", None, "val")
    assert load_experiment(yaml.safe_load(experiment.to_yaml())) == experiment


def test_overrides_reach_a_source_and_displace_its_other_choice(file, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path / "tokenizer")
    changes = {"data.sources.mails.val_fraction": 0.1, "data.sources.mails.train": "other.csv"}
    mails = load_experiment(file, changes).data.of_source("mails")
    assert (mails.val, mails.val_fraction, mails.train.url) == (None, 0.1, str(tmp_path / "tokenizer/other.csv"))
    assert list(load_experiment(file, {"data.sources.mails": None}).data.sources) == ["reviews"]
    assert load_experiment(file, {"data.train": "one.csv"}).data.sources is None


@pytest.mark.parametrize(
    ("weights", "expected"), [((None, None), (0.2, 0.8)), ((3, None), (0.75, 0.25)), ((0.3, 0.1), (0.75, 0.25))]
)
def test_a_missing_weight_is_one_unless_all_are_missing(file, weights, expected):
    sizes = {"reviews": 10, "mails": 40}
    changes = {f"data.sources.{name}.weight": weight for name, weight in zip(sizes, weights, strict=True)}
    assert tuple(map(float, shares_of(load_experiment(file, changes).data, sizes).values())) == expected


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.sources.mails.max_length": 8}, "mails.max_length: this key has one value for the run"),
        ({"data.sources.mails.lable": "x"}, "mails.lable: unknown key. Did you mean 'label'"),
        ({"data.sources.mails.wieght": 2}, "mails.wieght: unknown key. Did you mean 'weight'"),
        ({"data.sources.mails.weight": -1}, "mails.weight: should be greater than or equal to 0"),
        ({"data.sources.mails.train": None}, "mails.train: this key is required"),
        ({"data.sources.mails.text_pair": "x"}, "mails.text_pair: the number of its columns is 1 here and 0"),
        ({"data.sources.mails.label": ["a", "b"]}, "mails.label: one label a row takes one column"),
        ({"data.sources.mails": "mails.csv"}, "mails: expected a map such as"),
        ({"data.sources": [{"train": "a.csv"}]}, "data.sources: expected a map from each source's name"),
        ({"data.sources": {"a/b": {"train": "a.csv"}}}, "'a/b' cannot be part of a key"),
        ({"data.sources": {"a": {"train": "a.csv", "weight": 0}}}, "every weight is 0"),
        ({"data.sources.mails.weight": 1, "data.train": "a.csv", "data.sources": {"a": {}}}, "data.train: cannot be"),
        ({"validation.metric": "loss/mail"}, "no metric 'loss/mail'. Did you mean 'loss/mails'"),
        ({"validation.metric": "f1/reviews", "data.val_fraction": None}, "the source reviews has no validation data"),
    ],
)
def test_a_mistake_names_its_key(file, changes, message):
    with pytest.raises(InputError, match=message):
        load_experiment(file, changes)


def test_the_same_targets_in_another_order_are_refused(file):
    keys = {"task": "regression", "data.targets": ["price", "age"]}
    load_experiment(file, keys | {"data.sources.mails.targets": ["cost", "years"]})
    with pytest.raises(InputError, match=r"mails\.targets: the other data has these columns in the order price"):
        load_experiment(file, keys | {"data.sources.mails.targets": ["age", "price"]})


def test_a_mistake_in_a_sources_file_names_the_source_the_file_and_the_line(file):
    (file.parent / "mails.csv").write_text("subject,label\nhello,ham\nwin,\n")
    with pytest.raises(InputError, match=r"^data.sources.mails: .*mails.csv:3: "):
        spec_of(load_experiment(file)).splits()


def test_the_identity_has_each_sources_content_and_weight_and_not_its_place_or_test_file(file):
    def changed(**changes):
        overrides = {f"data.sources.mails.{key}": value for key, value in changes.items()}
        return changed_keys(before, identify(load_experiment(file, overrides), {}))

    before, other = identify(load_experiment(file), {}), file.parent / "reviews.csv"
    (file.parent / "moved.csv").write_bytes((file.parent / "mails.csv").read_bytes())
    assert changed(train=file.parent / "moved.csv", test=other) == []
    assert changed(train=other, weight=2) == ["data.sources.mails.train", "data.sources.mails.weight"]


def test_pods_read_the_uploaded_copies(file, tmp_path):
    experiment = load_experiment(file)
    uploads = [plan_upload(named, Location(str(tmp_path / "store"))) for named in experiment.inputs()]
    for upload in uploads:
        upload.execute()
    for table in tmp_path.glob("*.csv"):
        table.unlink()
    in_pod = load_experiment(json.loads(json.dumps(with_uploads(experiment, uploads).to_dict())))
    assert {name: len(part) for name, part in spec_of(in_pod).splits().train.parts.items()} == {
        "mails": 2,
        "reviews": 4,
    }


def test_a_task_that_is_not_imported_keeps_its_sources(file):
    document, base = read_document(file, {"task": "absent:Task", "data.sources.mails.own": [1]})
    mails = build_experiment(document, base, imports=False).to_dict()["data"]["sources"]["mails"]
    assert (mails["train"], mails["own"]) == (str(file.parent / "mails.csv"), [1])


def test_a_source_may_be_a_table_in_memory(file):
    frame = pd.DataFrame({"subject": ["a", "b", "c"], "label": ["ham", "spam", "ham"]})
    splits = spec_of(load_experiment(file, {"data.sources.mails.train": frame})).splits()
    assert [example.text for example in splits.train.parts["mails"]] == ["a", "b", "c"]


def test_the_schema_knows_the_keys_of_a_source():
    validator = jsonschema.Draft202012Validator(experiment_schema())
    assert validator.is_valid(yaml.safe_load(FILE))
    for wrong in ("wieght: 3", "max_length: 3", "weight: three"):
        assert not validator.is_valid(yaml.safe_load(FILE.replace("weight: 3", wrong)))


def test_a_task_of_your_own_says_which_of_its_keys_a_source_may_set():
    class Keys(DataSection):
        source_keys = ("column",)
        column: int = 0
        size: int = 1

    class Listed(DataSection):
        sources: list[str]

    def load(base, section, data):
        task = type("Own", (base,), {"Data": section})()
        return build_experiment(*read_document({"name": "own", "data": data}), task).data

    assert load(StreamingTask, Keys, {"sources": {"a": {"train": "a", "column": 2}}}).of_source("a").column == 2
    with pytest.raises(InputError, match=r"a.size: .* name it in Keys.source_keys"):
        load(StreamingTask, Keys, {"sources": {"a": {"train": "a", "size": 2}}})
    with pytest.raises(InputError, match=r"data.sources: this task does not stream"):
        load(Task, Keys, {"sources": {"a": {"train": "a"}}})
    assert load(Task, Listed, {"sources": ["en", "de"]}).sources == ["en", "de"]
