"""`predict` gives each row its own prediction, drops no column, and replaces nothing that it was not told to."""

import contextlib
import csv
import json
import shutil
import subprocess
import sys
from unittest import mock

import pyarrow.parquet
import pytest

from launcher.cli.models import predict
from tests.support.cases import case
from tests.support.inference import printed
from tests.support.models import chat_templates
from tests.support.models.language_models import tiny_language_model
from tests.support.training import fit
from train_entry import InputError
from train_entry.commands.prediction import node, worker
from train_entry.storage import Location

ROWS = 256  # four parts


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    """A probe from x to y."""
    folder = tmp_path_factory.mktemp("line")
    (folder / "line.csv").write_text("x,y\n" + "".join(f"{n / 50},{n / 25}\n" for n in range(50)))
    data = {"train": str(folder / "line.csv"), "features": "x", "targets": "y"}
    fit({"name": "line", "task": "probe", "output": str(folder / "run"), "data": data, "train": {"max_steps": 2}})
    return folder / "run"


@pytest.fixture(autouse=True)
def workers_here(monkeypatch):
    """A stand-in for the start of a process: the worker's own code runs in this one, and raises its errors here."""

    monkeypatch.setattr(node, "_start", lambda processes: contextlib.nullcontext(mock.Mock(poll=lambda: 0)))
    monkeypatch.setattr(node, "_assign", lambda process, request: worker.predict_parts(request))
    monkeypatch.setattr("signal.signal", lambda *_: None)
    for name in ("log", "retry_policy"):
        monkeypatch.setattr(worker, name, mock.Mock())


def write_rows(file, shift=0):
    """The file is far longer than a reader's buffer, and has the same size for any shift."""
    with file.open("r+" if file.exists() else "w") as opened:
        opened.write("x,note\n" + "".join(f"{1000 + shift + n},{'a' * 6000}\n" for n in range(ROWS)))
    return file


def predicted(run, data, output, **flags):
    predict(str(run), data=data and str(data), output=str(output), **flags)
    return output


def rows_in(file):
    return list(map(json.loads, file.read_text().splitlines()))


def pairs(rows):
    return [(row["x"], pytest.approx(row["prediction"]["y"], rel=1e-5)) for row in rows]


@contextlib.contextmanager
def after_writing(ending, action):
    write = Location.write

    def writing(file, content):
        write(file, content)
        if file.name.endswith(ending):
            action()

    with mock.patch.object(Location, "write", writing):
        yield


def half_done(run, data, output, **flags):
    """Returns the two parts that an interrupted prediction leaves."""
    with after_writing("-000001.jsonl", mock.Mock(side_effect=KeyboardInterrupt)), pytest.raises(KeyboardInterrupt):
        predicted(run, data, output, **flags)
    return sorted(output.parent.glob(f"{output.name}.parts/part-*"))


@pytest.fixture
def data(tmp_path):
    return write_rows(tmp_path / "in.csv")


@pytest.mark.parametrize("moment", ["plan.json", "-000000.jsonl"])
def test_no_row_comes_from_an_input_that_was_edited_and_put_back(run, data, tmp_path, moment):
    output, expected = tmp_path / "out.jsonl", pairs(printed("predict", run, data))
    edited = after_writing(moment, lambda: write_rows(data, shift=5000))
    with edited, pytest.raises(InputError, match=r"is not what it was|was changed or removed"):
        predicted(run, data, output)
    assert pairs(rows_in(predicted(run, write_rows(data), output))) == expected


def test_no_row_comes_from_a_model_that_was_replaced_after_the_plan(run, data, tmp_path):
    model = shutil.copytree(run / "model", tmp_path / "model")
    weights = (model / "model.safetensors").read_bytes()
    replaced = after_writing("plan.json", lambda: (model / "model.safetensors").write_bytes(weights[:-4] + bytes(4)))
    with replaced, pytest.raises(InputError, match="The model is not what it was"):
        predicted(model, data, model / "out.jsonl")
    (model / "model.safetensors").write_bytes(weights)
    assert pairs(rows_in(predicted(model, data, model / "out.jsonl"))) == pairs(printed("predict", run, data))


@pytest.mark.parametrize("damage", ["a digit", "another part", "no checksum"])
def test_a_damaged_part_is_predicted_again_and_a_whole_one_is_not(run, data, tmp_path, damage):
    first, second = half_done(run, data, output := tmp_path / "out.jsonl")
    wrong = second.read_text().replace('"1100"', '"1101"')
    lines = "".join(wrong.splitlines(keepends=True)[:64])
    second.write_text({"a digit": wrong, "another part": first.read_text(), "no checksum": lines}[damage])
    with after_writing(first.name, lambda: pytest.fail("a whole part was predicted again")):
        assert pairs(rows_in(predicted(run, data, output))) == pairs(printed("predict", run, data))


@pytest.mark.parametrize("moment", ["before the next start", "while it predicts"])
def test_a_file_that_has_appeared_at_the_output_needs_overwrite(run, data, tmp_path, moment):
    half_done(run, data, output := tmp_path / "out.jsonl")
    if moment == "before the next start":
        output.write_text("mine")
    with after_writing("-000003.jsonl", lambda: output.write_text("mine")), pytest.raises(InputError, match="exists"):
        predicted(run, data, output)
    assert output.read_text() == "mine"
    assert len(rows_in(predicted(run, data, output, overwrite=True))) == ROWS


@pytest.mark.parametrize("mistake", ["no such file", "no such column", "a key", "the device"])
def test_a_mistake_with_overwrite_leaves_the_output_and_the_parts(run, data, tmp_path, mistake):
    (output := tmp_path / "out.jsonl").write_text("earlier")
    parts = {part: part.read_bytes() for part in half_done(run, data, output, overwrite=True)}
    if mistake != "no such file":
        (tmp_path / "other.csv").write_text("z\n1\n" if mistake == "no such column" else "x\n1\n")
    keys = {"a key": ["data.txet=a"], "the device": ["train.device=cuda"]}.get(mistake)
    with mock.patch("torch.cuda.is_available", lambda: False), pytest.raises(InputError):
        predicted(run, tmp_path / "other.csv", output, overwrite=True, assignments=keys)
    assert output.read_text() == "earlier" and {part: part.read_bytes() for part in parts} == parts

    output.unlink()
    with after_writing("-000000.jsonl", lambda: pytest.fail("a whole part was predicted again")):
        assert len(rows_in(predicted(run, data, output))) == ROWS


def test_an_input_column_keeps_its_values_and_has_one_name_in_all_rows(run, tmp_path):
    given = [{"x": 1, "prediction": "B"}, {"x": 2, "prediction": "C", "input_prediction": "A"}]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in given))
    for rows in (printed("predict", run, file), rows_in(predicted(run, file, tmp_path / "out.jsonl"))):
        assert [list(row.pop("prediction")) for row in rows] == [["y"], ["y"]]
        assert rows == [
            {"x": 1, "input_input_prediction": "B"},
            {"x": 2, "input_input_prediction": "C", "input_prediction": "A"},
        ]


def test_a_csv_of_predictions_keeps_its_columns_when_it_is_predicted_again(run, tmp_path):
    (file := tmp_path / "in.csv").write_text("x,prediction.y\n1,earlier\n")
    [row] = csv.DictReader(predicted(run, file, tmp_path / "out.csv").read_text().splitlines())
    assert float(row.pop("prediction.y")) == pytest.approx(printed("predict", run, file)[0]["prediction"]["y"])
    assert row == {"x": "1", "input_prediction.y": "earlier"}


def test_parquet_changes_no_argument_of_a_call_and_no_long_number(run, tmp_path):
    arguments = [{"city": "Paris"}, {"a": 1, "b": None}]
    calls = [[{"type": "function", "function": {"name": "f", "arguments": each}}] for each in arguments]
    given = [{"x": 1, "id": 2**60 + 1, "tool_calls": calls[0]}] * 64 + [{"x": 1, "id": 0.5, "tool_calls": calls[1]}]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in given))
    rows = pyarrow.parquet.read_table(predicted(run, file, tmp_path / "out.parquet")).to_pylist()[-2:]
    assert [json.loads(row["tool_calls"][0]["function"]["arguments"]) for row in rows] == arguments
    assert [json.loads(row["id"]) for row in rows] == [2**60 + 1, 0.5]


def test_a_row_that_a_crash_quotes_cannot_steer_the_terminal():
    script = "from train_entry.commands.requests import serve_request\ndef serve(row): raise ValueError(row['text'])\n"
    command = [sys.executable, "-c", f"{script}serve_request(serve)", json.dumps({"text": "a\x1b[2J"})]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    assert done.returncode == 1 and done.stderr.endswith("ValueError: a\\x1b[2J\n")


def test_a_split_in_parallel_files_is_predicted(tmp_path, tiny):
    (source := tmp_path / "source.txt").write_text("cat\ndog\n")
    (target := tmp_path / "target.txt").write_text("red cat\nred dog\n")
    files = {"source": str(source), "target": str(target)}
    values = case("seq2seq", tmp_path, tiny()) | {"data": {"train": files, "test": files}, "schedule": {}}
    fit(values | {"train": {"max_steps": 1}})
    rows = rows_in(predicted(values["output"], None, tmp_path / "out.jsonl"))
    assert len(rows) == 2 and rows == printed("predict", values["output"], split="test")


@pytest.mark.long
def test_reasoning_and_tool_calls_come_out_in_every_format(tmp_path):
    """The model has learnt its rows by heart. The first part has no reasoning and no call."""
    tokenizer = chat_templates.tokenizer_for(next(iter(chat_templates.OWN_TEMPLATES.values())))
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "max_position_embeddings": 2048}
    model = tiny_language_model(tmp_path / "model", tokenizer=tokenizer, **sizes)
    rows = list(chat_templates.ROWS.values())
    (train := tmp_path / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    values = {"name": "chat", "task": "causal_lm", "output": str(tmp_path / "run"), "data": {"train": str(train)}}
    values["model"] = {"pretrained": str(model), "generation": {"max_new_tokens": 100}}
    fit(values | {"train": {"max_steps": 200, "batch_size": 3}, "optimizer": {"lr": 0.01}})
    questions = [row | {"messages": row["messages"][:1], "reasoning": "mine"} for row in rows[:1] * 63 + rows]
    (file := tmp_path / "in.jsonl").write_text("".join(json.dumps(row) + "\n" for row in questions))

    def fields(rows, arguments_of):
        return [
            (row["input_reasoning"], row["prediction"].strip(), row["reasoning"] or None, arguments_of(row))
            for row in rows[-3:]
        ]

    def arguments(calls):
        return [call["function"]["arguments"] for call in calls]

    lines, table, columns = (
        predicted(tmp_path / "run", file, tmp_path / f"out.{kind}") for kind in ("jsonl", "csv", "parquet")
    )
    table, columns = list(csv.DictReader(table.read_text().splitlines())), pyarrow.parquet.read_table(columns)
    assert (
        fields(rows_in(lines), lambda row: arguments(row["tool_calls"]))
        == fields(table, lambda row: arguments(json.loads(row["tool_calls"])))
        == fields(columns.to_pylist(), lambda row: list(map(json.loads, arguments(row["tool_calls"]))))
        == [
            ("mine", "blue", None, []),
            ("mine", "green", "it grows", []),
            ("mine", "", None, [{"port": "Brill", "days": 2}]),
        ]
    )
