"""`predict --output`: its formats, its order on several processes, and going on after an interruption."""

import csv
import io
import json
import subprocess

import pyarrow.parquet
import pytest

from tests.support.cases import case, sentences
from tests.support.inference import printed
from tests.support.processes import PODTRAIN, eventually, podtrain, write_experiment
from tests.support.training import fit
from train_entry import InputError, PodtrainError
from train_entry.commands.prediction.joining import join_parts
from train_entry.commands.prediction.parts import Parts, Plan
from train_entry.runs.history import json_line
from train_entry.storage import Location

ROWS = [
    [{"id": 1, "text": "=cmd()", "note": None, "prediction": {"a": 1, "b": -0.5}, "tags": []}],
    [
        {
            "id": "x",
            "text": 'a,"b"\r\n\u2028é',
            "note": "-1.5",
            "prediction": {"a": 0.5, "b": 2},
            "tags": ["@a"],
            "new": {},
        }
    ],
]


def joined(file):
    join_parts(lambda: ("".join(map(json_line, part)).encode() for part in ROWS), Location(str(file)), False)
    return file


@pytest.mark.parametrize(("name", "separator"), [("a.CSV", ","), ("a.tsv", "\t")])
def test_texts_stay_text_in_csv_and_each_target_has_a_column(tmp_path, name, separator):
    text = joined(tmp_path / name).read_bytes().decode()
    assert list(csv.reader(io.StringIO(text, newline=""), delimiter=separator)) == [
        ["id", "text", "note", "prediction.a", "prediction.b", "tags", "new"],
        ["1", "'=cmd()", "", "1", "-0.5", "[]", ""],
        ["x", 'a,"b"\r\n\u2028é', "-1.5", "0.5", "2", '["@a"]', "{}"],
    ]


def test_parquet_gets_the_types_that_hold_all_the_parts(tmp_path):
    first, second = pyarrow.parquet.read_table(joined(tmp_path / "a.parquet")).to_pylist()
    assert (first, second) == (ROWS[0][0] | {"id": "1", "new": None}, ROWS[1][0] | {"new": "{}"})


def test_nothing_is_replaced_without_overwrite_and_only_own_files_are_removed(tmp_path):
    parts, plan, other = Parts(Location(str(tmp_path / "a.csv"))), Plan.of("a", 200), Plan.of("b", 200)
    parts.begin(plan)
    parts.write(plan, 0, "{}\n" * 63)
    parts.check_can_begin(plan, overwrite=False)
    with pytest.raises(InputError, match="another model, other data or other keys"):
        parts.check_can_begin(other, overwrite=False)
    with pytest.raises(PodtrainError, match="is damaged"):
        list(parts.contents(plan))
    parts.begin(plan)
    assert parts.missing(plan) == [0, 1, 2, 3]

    (parts.folder / "mine.txt").write("mine")
    parts.remove()
    assert parts.folder.names() == ["mine.txt"]
    with pytest.raises(InputError, match=r"holds mine\.txt"):
        parts.check_can_begin(plan, overwrite=True)


@pytest.fixture(scope="module")
def run(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("predict")
    values = case("classification", folder, tiny())
    fit(values)
    lines = (json_line({"id": number, "text": " ".join(words)}) for number, words in enumerate(sentences(6400, 4)))
    (folder / "new.jsonl").write_text("".join(lines))
    return values["output"], folder / "new.jsonl"


@pytest.mark.long
def test_a_prediction_that_was_stopped_goes_on_with_other_processes_and_keeps_the_order(run, tmp_path):
    (output, data), file = run, tmp_path / "out.jsonl"
    arguments = ["predict", output, "--data", data, "--output", file]
    with subprocess.Popen([*PODTRAIN, *map(str, arguments)]) as first:
        part = eventually(lambda: next(tmp_path.glob("out.jsonl.parts/part-*-000001.jsonl"), None))
        first.terminate()
    assert first.returncode == 143 and not file.exists()
    parts = Parts(Location(str(file)))
    *lines, _ = part.read_text().splitlines(keepends=True)
    parts.write(parts.plan(), 1, "".join(lines).replace('"id"', '"kept": true, "id"'))

    assert "parts are finished already" in podtrain(*arguments, "--procs", 2).stderr
    rows, expected = list(map(json.loads, file.read_text().splitlines())), printed("predict", output, data)
    assert [row["id"] for row in rows] == list(range(6400))
    assert [row["id"] for row in rows if "kept" in row] == list(range(100, 200))
    assert [row["probability"] for row in rows] == pytest.approx([row["probability"] for row in expected], abs=1e-5)
    assert [each.name for each in tmp_path.iterdir()] == ["out.jsonl"]
    assert "exists. Choose another name" in podtrain(*arguments, code=2).stderr


@pytest.mark.long
def test_the_processes_find_the_code_that_lies_beside_the_experiment(run, tmp_path, tiny):
    (tmp_path / "beside.py").write_text("from torch.optim import SGD as Own")
    file = write_experiment(tmp_path, case("classification", tmp_path, tiny()) | {"optimizer": {"type": "beside:Own"}})
    podtrain("predict", file, "--model", f"{run[0]}/model", "--data", run[1], "--output", tmp_path / "out.jsonl")
    assert len((tmp_path / "out.jsonl").read_text().splitlines()) == 6400


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--output", "a.xlsx"], "ends in .jsonl"),
        (["--procs", 2], "Name one with --output"),
        (["--output", "DATA", "--overwrite"], "is an input"),
    ],
)
def test_a_mistake_writes_nothing(run, tmp_path, flags, message):
    flags = [run[1] if flag == "DATA" else flag for flag in flags]
    assert message in podtrain("predict", run[0], "--data", run[1], *flags, code=2, cwd=tmp_path).stderr
    assert not any(tmp_path.iterdir())
