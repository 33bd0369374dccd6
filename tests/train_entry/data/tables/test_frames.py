import json

import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from tests.support.data_sets import datasets, experiment_on
from train_entry import InputError, load_experiment
from train_entry.data.tables.frames import is_frame, write_frame
from train_entry.storage.cache import cache_root
from train_entry.tasks.registry import spec_of

ROWS = [{"text": f"text {number}", "label": number % 3} for number in range(6)]


@pytest.fixture
def stored(tmp_path):
    return lambda value: pyarrow.parquet.read_table(write_frame(value, tmp_path).path)


def labelled():
    features = datasets.Features(text=datasets.Value("string"), label=datasets.ClassLabel(names=["a", "b", "c"]))
    return datasets.Dataset.from_list(ROWS, features)


@pytest.mark.parametrize("build", [pandas.DataFrame, pyarrow.Table.from_pylist, datasets.Dataset.from_list])
def test_a_table_in_memory_is_data_for_any_key(build):
    experiment = load_experiment(experiment_on(train=build(ROWS)).to_dict(), {"data.val": build(ROWS[:2])})
    splits = spec_of(experiment).splits()
    assert [example.row.cells for example in splits.train] == ROWS and len(splits.val) == 2
    assert experiment.data.train.path.parent == cache_root() / "tables"


def test_nothing_else_is_taken_for_a_frame():
    own = type("Dataset", (), {"__module__": "datasets"})
    assert not any(map(is_frame, ["a.csv", ROWS, pandas.Series([1]), np.zeros(2), own(), None]))
    with pytest.raises(InputError, match=r"data\.train: give one table, such as the item 'train'"):
        experiment_on(train=datasets.DatasetDict(train=labelled()))


def test_the_same_rows_give_the_same_file_however_they_are_held(tmp_path):
    rows = [{"text": f"text {number % 5000}", "label": number % 3} for number in range(12_000)]
    frame, table = pandas.DataFrame(rows), pyarrow.Table.from_pylist(rows)
    first = write_frame(rows, tmp_path)
    version = first.version()
    same = [frame, frame.astype({"text": object}), frame.astype("category"), frame.set_axis(frame.index[::-1])]
    for value in [*same, table, pyarrow.concat_tables([table[:7], table[7:]])]:
        assert write_frame(value, tmp_path) == first
    assert first.version() == version
    assert pyarrow.parquet.read_table(first.path).to_pylist() == rows
    assert write_frame(rows[::-1], tmp_path) != first


def test_a_damaged_copy_is_replaced(tmp_path, stored):
    write_frame(ROWS, tmp_path).write("damaged")
    assert stored(ROWS).to_pylist() == ROWS


def test_a_dataset_keeps_its_order_and_the_names_of_its_labels(stored, tmp_path):
    chosen = labelled().shuffle(seed=1).select([4, 0, 2])
    table = stored(chosen.with_format("numpy"))
    assert table.to_pylist() == list(chosen)
    assert json.loads(table.schema.metadata[b"huggingface"])["info"]["features"]["label"]["names"] == ["a", "b", "c"]
    assert write_frame(chosen, tmp_path) == write_frame(chosen.flatten_indices(), tmp_path)


def test_a_datasets_columns_and_transform_are_those_that_it_shows(stored):
    assert stored(labelled().with_format("numpy", columns=["text"])).column_names == ["text"]
    shouted = labelled().with_transform(lambda batch: {"text": [text.upper() for text in batch["text"]]})
    assert stored(shouted).to_pylist() == [{"text": row["text"].upper()} for row in ROWS]


def test_mixed_values_become_text_and_missing_ones_stay_missing(stored):
    frame = pandas.DataFrame({"text": ["a", 7, np.nan, None, pandas.NA, np.float64(0.5)], "n": [1, None, 2, 3, 4, 5]})
    assert stored(frame).to_pydict() == {"text": ["a", "7", None, None, None, "0.5"], "n": [1, None, 2, 3, 4, 5]}


def test_a_columns_type_fits_its_last_rows_too(stored):
    rows = [{"a": 1, "b": 1, "c": []}] * 10_000 + [{"a": 0.5, "b": "x", "c": ["y"], "d": True}]
    assert stored(rows)[-2:].to_pylist() == [{"a": 1, "b": "1", "c": [], "d": None}, rows[-1]]


def test_names_become_text_and_a_named_index_a_column(stored):
    assert stored(pandas.DataFrame([["a", 1]])).to_pylist() == [{"0": "a", "1": 1}]
    assert stored(pandas.DataFrame({("a", "b"): [1]})).column_names == ["a_b"]
    assert stored(pandas.DataFrame(ROWS).set_index("text")).to_pylist() == ROWS


@pytest.mark.parametrize(
    ("frame", "message"),
    [
        (pandas.DataFrame({"text": []}), "the table has no rows"),
        (pandas.DataFrame(index=[1]), "the table has no columns"),
        (pandas.DataFrame([[1, 2]], columns=[1, "1"]), "2 columns are named '1'"),
        (pandas.DataFrame({"tags": [["a"], "b"]}), "the column 'tags' cannot be stored"),
        (pandas.DataFrame({"model": [object()]}), "the column 'model' cannot be stored"),
        (pandas.DataFrame({"text": ["\ud83d"]}, dtype=object), "the column 'text' cannot be stored"),
        (pandas.DataFrame({"notes": [{}]}), "the table cannot be stored"),
    ],
)
def test_what_cannot_be_stored_gets_one_message(frame, message):
    with pytest.raises(InputError, match=rf"data\.train: {message}"):
        experiment_on(train=frame)


def test_a_list_must_hold_dicts(tmp_path):
    with pytest.raises(InputError, match="row 2 must be a dict"):
        write_frame([ROWS[0], "text"], tmp_path)
