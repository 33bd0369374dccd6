"""`validate --data --row N` shows the row that an error message would name."""

import json

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest

from launcher.actions.checking.previewing import describe_row
from launcher.cli import app
from tests.support.processes import write_experiment
from tests.support.tasks.decoders import chat, sequences, whole_batch
from train_entry import InputError, load_experiment
from train_entry.tasks.registry import spec_of


@pytest.fixture
def row(make, tmp_path):
    """Returns the description of a row, in an experiment whose training file has this content."""

    def describe(task, place, content=None, name="data", **data):
        values = make(task)
        if content is not None:
            (tmp_path / name).write_text(content)
            data["train"] = str(tmp_path / name)
        keys = {f"data.{key}": value for key, value in data.items()}
        return describe_row(load_experiment(values, keys), str(place))

    return describe


def lines(*rows):
    return "".join((json.dumps(each) if each else "") + "\n" for each in rows)


def texts(found):
    return [[(run["text"], run["trained"]) for run in each["rendered"]] for each in found["sequences"]]


def test_a_chat_has_the_tokens_and_targets_that_training_gets(make):
    values = make("causal_lm")
    task, batch = whole_batch(values, training=True)
    found = describe_row(load_experiment(values), "4")
    (sequence,), start = found["sequences"], batch.tokens.starts[3]
    assert sequence["ids"] == sequences(batch.tokens)[3] and (found["line"], found["split"]) == (4, "train")
    targets = np.array(sequence["ids"])[batch.is_target[start : start + len(sequence["ids"])]]
    trained = [text for text, is_trained in texts(found)[0] if is_trained]
    assert len(trained) == 2 and "".join(trained) == task.tokenizer.decode(targets)
    assert sequence["target_tokens"] == len(targets)


def test_the_command_prints_text_or_json(make, tmp_path, capsys):
    (tmp_path / "t.csv").write_text('text,label\nada,0\n"the \x1b[31m\ncats run in paris",1\n')
    file = write_experiment(tmp_path, make() | {"data": {"train": "t.csv", "max_length": 6, "label_names": ["n", "y"]}})
    app(["validate", str(file), "--data", "--row", "3"], standalone_mode=False)
    printed = capsys.readouterr().out
    assert "t.csv:3 is for training.\nThe input is over 6 tokens" in printed and "\x1b" not in printed
    assert "  pieces   [CLS] the " in printed and printed.endswith('  trained  ["y"]\n')
    app(["validate", str(file), "--data", "--row", "t.csv:4", "--json"], standalone_mode=False)
    found = json.loads(capsys.readouterr().out)
    assert found["line"] == 3 and "No row starts on line 4" in found["notes"][0]


def test_the_number_is_that_of_an_error_message_and_later_rows_are_not_read(row):
    content = lines(*[{"messages": chat("ada", "cat")}] * 1001, None, {"messages": [{"role": "x", "content": ""}]})
    assert row("causal_lm", 1001, content, "a.jsonl")["fields"]["messages"][0]["content"] == "ada"
    with pytest.raises(InputError, match=r"a\.jsonl:1003: .* unknown role"):
        row("causal_lm", 1003, content, "a.jsonl")


@pytest.mark.parametrize(
    ("task", "content", "line", "keys", "reason"),
    [
        ("classification", "text,label\na,x\n", 1, {}, "The first example starts on line 2"),
        ("classification", "text,label\na,x\n\nb,y\n", 3, {}, "blank"),
        ("classification", "text,label\na,x\n,\nb,y\n", 3, {}, "all empty"),
        ("classification", "text,label\na,x\ntext,label\nb,y\n", 3, {}, "repeats the header"),
        ("classification", "text,label\na,x\nb,?\n", 3, {"unlabelled": ["?"]}, "no label"),
        ("seq2seq", "label,text\na,x\nb,\nc,y,z\n", 3, {}, "target is empty"),
        ("masked_lm", lines({"text": "a"}, {"text": " "}), 2, {}, "blank"),
        ("causal_lm", lines({"text": "a"}, {"text": " "}), 2, {}, "blank"),
        ("causal_lm", lines({"messages": chat("cat " * 9, "ada")}), 1, {"max_length": 8}, "no target"),
    ],
)
def test_a_row_that_is_left_out_says_why(row, task, content, line, keys, reason):
    assert reason in row(task, line, content, **keys)["left_out"]


def test_a_row_says_which_split_has_it(make):
    experiment = load_experiment(make("text_to_pose"), {"data.val_fraction": 0.3})
    held_out = [example.row.line for example in spec_of(experiment).splits().val]
    assert [line for line in range(1, 23) if describe_row(experiment, str(line))["split"] == "val"] == held_out
    experiment = load_experiment(make("text_to_pose"))
    for place in ("val:2", "val.jsonl:2", f"{experiment.data.val}:2"):
        found = describe_row(experiment, place)
        assert (found["split"], found["fields"]["words"]) == ("val", spec_of(experiment).splits().val[1].words)


def test_long_rows_are_shown_in_their_parts(row):
    tagged = row("tagging", 4, "ada\tO\n\ncats\tB-x\n" + "dog\tO\n" * 3, max_length=6)
    assert [each["pieces"] for each in tagged["sequences"]] == [
        ["[CLS]", "cat", "##s", "dog", "dog", "[SEP]"],
        ["[CLS]", "dog", "[SEP]"],
    ]
    assert (tagged["line"], tagged["word_pieces"][0], tagged["fields"]["labels"][0]) == (3, ["cat", "##s"], "B-x")
    masked = row("masked_lm", 3, "ada\n\n" + "cat " * 6, max_length=6)
    assert texts(masked) == [[("[CLS] cat cat cat [SEP]", False)]] * 2 and "15%" in masked["notes"][0]
    pair = row("seq2seq", 2, "label,text\nada,cat cat cat cat cat\n", max_target_length=4)
    assert texts(pair) == [[("ada</s>", False), ("cat cat cat</s>", True)]] and "target is over 4" in pair["notes"][0]


def test_the_other_tasks_show_their_rows(row):
    assert len(row("multi_label_probe", 2)["sequences"]) == 2  # a pair's texts are embedded apart
    assert len(row("regression", 2)["fields"]["targets"]) == 2
    assert row("own_task", "val:7")["split"] == "val"


def test_rows_without_lines_go_by_their_numbers(row, tmp_path):
    rows = [{"text": text, "label": "x"} for text in ("ada", "cat", "dog")]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "t.parquet")
    assert row("classification", 2, train=str(tmp_path / "t.parquet"))["fields"]["text"] == "cat"
    assert row("classification", 3, json.dumps(rows))["fields"]["text"] == "dog"
    with pytest.raises(InputError, match="ends before row 4"):
        row("classification", 4, train=str(tmp_path / "t.parquet"))


def test_token_files_go_by_their_sequences(row, make, tmp_path):
    (tmp_path / "t.txt").write_text("ada\ncat dog cat dog cat\n")
    prefix, tokenizer = str(tmp_path / "tokens"), make("causal_lm")["model"]["pretrained"]
    app(["preprocess", str(tmp_path / "t.txt"), "-o", prefix, "--tokenizer", tokenizer], standalone_mode=False)
    first, second = texts(row("causal_lm", 2, train=prefix, max_length=4))
    assert first == [("<s>", False), ("cat dog", True)] and second == [(" cat", False), (" dog cat", True)]


@pytest.mark.parametrize(
    ("place", "keys", "cause"),
    [
        (24, {}, r"train\.csv has only 23 lines"),
        (0, {}, "expected a line's number from 1"),
        ("test:1", {}, r"no data\.test"),
        ("trian.csv:2", {}, r"no file 'trian\.csv'. Choose from: .*train\.csv"),
        (2, {"train": "*.csv"}, "2 such files. Name one"),
    ],
)
def test_a_place_that_the_data_lacks_is_refused(row, tmp_path, monkeypatch, place, keys, cause):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=cause):
        row("classification", place, **keys)
