"""`predict` gives one row for each row of its input, in order, whatever a row or a word holds."""

import csv
import io
import json
import re

import pyarrow
import pyarrow.parquet
import pytest

from tests.support.cases import case
from tests.support.inference import printed
from tests.support.models.architectures import save_model
from tests.support.training import fit

TEXTS = ["---", "good cat", "", "text", " ", "# not", "None", "\u200b", "a\u2028b", "a, b; c", "bad dog", ""]


@pytest.fixture(scope="module")
def run_of(tmp_path_factory, tiny):
    runs = {}

    def trained(task, name="bert"):
        if (task, name) not in runs:
            folder = tmp_path_factory.mktemp(task)
            values = case(task, folder, tiny() if name == "bert" else save_model(folder / "model", name))
            fit(values, {"train.epochs": 1, "data.val": None} | ({"data.val_fraction": 0.2} if task == "probe" else {}))
            runs[task, name] = values["output"]
        return runs[task, name]

    return trained


def delimited(rows, separator=","):
    text = io.StringIO()
    csv.writer(text, delimiter=separator).writerows(rows)
    return text.getvalue().encode()


def json_lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows).encode()


def parquet(texts):
    sink = io.BytesIO()
    pyarrow.parquet.write_table(pyarrow.table({"text": texts}), sink)
    return sink.getvalue()


WITH_NULLS = [text or None for text in TEXTS]
TABLES = {
    "one column.csv": delimited([text] for text in ["text", *TEXTS]),
    "blank lines.csv": "\n".join(["text", *TEXTS[:-1], '""', "", ""]).encode(),
    "two columns.csv": delimited([text, text and "note"] for text in ["text", *TEXTS]).replace(b"---,note", b"---,---"),
    "two columns.tsv": delimited(([text, text and "note"] for text in ["text", *TEXTS]), "\t"),
    "nulls.jsonl": json_lines({"text": text} for text in WITH_NULLS),
    "nulls.parquet": parquet(WITH_NULLS),
}


@pytest.mark.parametrize(
    ("task", "name", "table"),
    [
        *(("classification", "bert", table) for table in TABLES),
        ("classification", "gpt2", "one column.csv"),
        ("probe", "bert", "one column.csv"),
    ],
)
def test_tables(run_of, tmp_path, task, name, table, messages):
    (tmp_path / table).write_bytes(TABLES[table])
    (tmp_path / "plain.jsonl").write_bytes(json_lines({"text": text} for text in TEXTS))
    found, plain = (printed("predict", run_of(task, name), tmp_path / file) for file in (table, "plain.jsonl"))
    assert [(row["text"] or "").strip() for row in found] == [text.strip() for text in TEXTS]
    assert re.search(rf"{table}:\d: \d rows are empty", messages.text)
    assert [row | {"text": None, "note": None} for row in found] == [
        row | {"text": None, "note": None} for row in plain
    ]


def test_the_rule_of_a_markdown_table_is_no_row(run_of, tmp_path):
    (tmp_path / "new.txt").write_text("| id | text |\n|---|---|\n| 1 | cat |\n")
    assert [row["text"].strip() for row in printed("predict", run_of("classification"), tmp_path / "new.txt")] == [
        "cat"
    ]


SENTENCES = [["#", "\u3000", "cat", "\xa0", "\u200b"], ["#tag", "---", "\u2028"], ["word", "\x85", "x" * 40]]
TAGGED = {
    "words.txt": ("\n\n".join(map("\n".join, SENTENCES)).encode(), SENTENCES),
    "hashtags.txt": (b"#a\n#b\n\n#c\n", [["#a", "#b"], ["#c"]]),
    "columns.conll": ("\n".join("".join(f"{word}\t_\n" for word in each) for each in SENTENCES).encode(), SENTENCES),
    "some empty.jsonl": (json_lines({"tokens": each} for each in [[], ["", " "], []]), [[], ["", " "], []]),
    "all empty.jsonl": (json_lines([{"tokens": []}]), [[]]),
}


@pytest.mark.parametrize("file", TAGGED)
@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_sentences(run_of, tmp_path, name, file):
    content, sentences = TAGGED[file]
    (tmp_path / file).write_bytes(content)
    rows = printed("predict", run_of("tagging", name), tmp_path / file)
    assert [row["tokens"] for row in rows] == sentences
    assert [(len(row["prediction"]), len(row["probability"])) for row in rows] == [(len(s), len(s)) for s in sentences]


@pytest.mark.parametrize("file", ["new.txt", "new.jsonl"])
def test_signs(run_of, tmp_path, file):
    texts = ["", "the cat", "", " ", "---", "dog"]
    content = json_lines({"text": text} for text in texts) if file == "new.jsonl" else "\n".join(texts).encode()
    (tmp_path / file).write_bytes(content)
    rows = printed("predict", run_of("text_to_pose"), tmp_path / file)
    assert [row["text"] for row in rows] == texts and all(row["pose"] for row in rows)
