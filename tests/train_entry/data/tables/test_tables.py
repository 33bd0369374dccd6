import csv
import gzip
import io
import json

import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tests.support.shared import shared_path
from train_entry import InputError
from train_entry.data.tables.cells import Numbers, label_of, text_of
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import TableData
from train_entry.data.text import MAX_ROW_CHARACTERS
from train_entry.storage import Location

ROWS = [("None", "NA", 1.5), ('café, "au" lait;\nnoir', "null", -2.25), ("# 3 | x", "7", 1000.0)]


def table(separator=",", header=("text", "label", "score"), rows=ROWS, **options):
    text = io.StringIO()
    csv.writer(text, delimiter=separator, lineterminator="\n", **options).writerows([header, *rows])
    return text.getvalue()


def json_lines(rows=ROWS):
    return "".join(json.dumps(dict(zip(("text", "label", "score"), row, strict=True))) + "\n" for row in rows)


def read(path, **keys):
    keys = TableData(train=str(path), **keys)
    rows = list(read_table(Location.parse(path), keys, ["text"], ["label", "score"], labelled=True))
    numbers = Numbers(keys.decimal, ["score"], lambda: rows)
    scores = [numbers.of(row, ["score"]) for row in rows]
    return [(text_of(row, "text"), label_of(row, "label"), score) for row, (score,) in zip(rows, scores, strict=True)]


def saved(folder, content, name="t.csv"):
    (folder / name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return folder / name


VARIANTS = {
    "clean": table(),
    "tabs": table("\t"),
    "semicolons": table(";"),
    "pipes": table("|"),
    "all quoted": table("\t", quoting=csv.QUOTE_ALL),
    "bom": "\ufeff" + table(),
    "crlf": table().replace("\n", "\r\n"),
    "cr": table().replace("\n", "\r"),
    "utf-16": table("\t").encode("utf-16"),
    "gzip": gzip.compress(table().encode()),
    "header case": table(header=(" Text", "LABEL ", "Score")),
    "title": "Survey of text, 2020\n\nText\n" + table(),
    "sep line": "sep=;\n" + table(";"),
    "empty rows": table().replace("score\n", "score\n\n,,\n") + "  \n,,\n",
    "trailing separators": table(header=("text", "label", "score", ""), rows=[(*row, "") for row in ROWS]),
    "no final newline": table().rstrip(),
    "decimal commas": table(";", rows=[(t, label, f"{n:,.2f}".translate({44: 46, 46: 44})) for t, label, n in ROWS]),
    "json lines": json_lines(),
    "json lines, spaced": "\ufeff" + json_lines().replace("\n", "\r\n\r\n").replace('"7"', "7"),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_file_reads_as_the_clean_one(tmp_path, variant):
    assert read(saved(tmp_path, VARIANTS[variant])) == ROWS


def test_parquet_globs_and_urls(tmp_path):
    columns = dict(zip(("text", "label", "score"), zip(*ROWS, strict=True), strict=True))
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "1.parquet")
    saved(tmp_path, json_lines(ROWS[:1]), "2.jsonl")
    assert read(tmp_path / "*.*") == ROWS + ROWS[:1]
    Location("memory://tables/t.csv").write(table())
    assert read("memory://tables/*.csv") == ROWS


def test_a_text_in_a_file_of_one_column_is_not_taken_for_the_header(tmp_path):
    path = saved(tmp_path, "text\nfirst\nText, call or email me\nlast\n")
    rows = read_table(Location(str(path)), TableData(train="x"), ["text"], [], labelled=False)
    assert [row["text"] for row in rows] == ["first", "Text, call or email me", "last"]


def test_a_tsv_whose_quotation_marks_are_plain_text(tmp_path):
    path = saved(tmp_path, 'text\tlabel\tscore\n"Oh," he said\ta\t1\n" unclosed\tb\t2\nc\td\t3\n')
    assert [row[0] for row in read(path)] == ['"Oh," he said', '" unclosed', "c"]


@pytest.mark.parametrize(
    ("last", "texts"),
    [
        ('"a\nb"', ["Hi", "a\nb"]),
        ('"a ""b"""', ["Hi", 'a "b"']),
        ('a 5" disk', ['"Hi"', 'a 5" disk']),
        ('"Oh," he said', ['"Hi"', '"Oh," he said']),
    ],
)
def test_the_line_that_shows_a_tsvs_quoting_may_come_late(tmp_path, last, texts):
    rows = read(saved(tmp_path, 'text\tlabel\tscore\n"Hi"\ta\t1\n' + "c\td\t3\n" * 1100 + f"{last}\tb\t2\n"))
    assert [rows[0][0], rows[-1][0]] == texts and len(rows) == 1102


def test_lone_quotation_marks_swallow_no_row_of_one_column(tmp_path):
    path = Location(str(saved(tmp_path, 'text\n"\nword\n"\n')))
    with pytest.raises(InputError, match=r"t.csv:3: .*data.quoting"):
        list(read_table(path, TableData(train="x"), ["text"], [], labelled=False))


@pytest.mark.parametrize(
    ("content", "message", "key", "first"),
    [
        ('text\tlabel\tscore\n"a\tx\t1\nb"\ty\t2\n', r"t.csv:3: .*data.quoting", {"quoting": False}, ('"a', "x", 1)),
        ('text,label,score\na,x,"1,234"\n', r"t.csv:2: .*data.decimal", {"decimal": "."}, ("a", "x", 1234)),
        (
            "text,label,score\nпривет,x,1\nэто очень хороший фильм,y,2".encode("cp1251"),
            r"t.csv:2: .*data.encoding",
            {"encoding": "cp1251"},
            ("привет", "x", 1),
        ),
    ],
)
def test_what_is_ambiguous_names_the_key_that_settles_it(tmp_path, content, message, key, first):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))
    assert read(tmp_path / "t.csv", **key)[0] == first


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", r"is empty"),
        ("text,label,score\n", r"has no rows"),
        ("text,lable,score\na,b,1\n", r"t.csv:1: there is no column 'label'. Did you mean 'lable'"),
        ("text,label,label,score\na,b,c,1\n", r"2 columns are named 'label'"),
        ('text,label,score\n"a\nb",x,1\nc,y,high\n', r"t.csv:4: score must be a number, not 'high'"),
        ("text,label,score\na,x,\n", r"t.csv:2: score is empty"),
        ("text,label,score\na,x,nan\n", r"t.csv:2: score must be a number"),
        ("text,label,score\na,x,1e99\n", r"t.csv:2: score must be a finite number"),
        ("text;label;score\na;x;1,5\nb;x;2.5\n", r"t.csv:3: .*The decimal mark here is ','"),
        ("text;label;score\na;x;1,5\nb;x;0.125\n", r"t.csv:3: .*The decimal mark here is ','"),
        (json_lines([(float("nan"), "a", 1)]), r"t.csv:1: text must be text, not nan"),
        ("text,label,score\na,,1\n", r"t.csv:2: label is empty"),
        ("text,label,score\na,b,c,1\n", r"t.csv:2: the row has 4 cells"),
        ('text,label,score\na,b,1\n"c,d,2\ne,f,3\n', r"t.csv:3: a quoted cell is not closed"),
        (json_lines() + '{"text": \n', r"t.csv:4: not JSON"),
        (json_lines() + '{"text": "a", "score": 1}\n', r"t.csv:4: there is no column 'label'"),
        (json_lines([(None, "a", 1)]), r"t.csv:1: text must be text, not null"),
        (json_lines([("\ud83d", "a", 1)]), r"t.csv:1: .*half of a character"),
        (gzip.compress(table().encode(), mtime=0)[:-9], r"cut short"),
        (b"PK\x03\x04 and so on", r"Excel workbook"),
    ],
)
def test_a_bad_file_names_the_line_and_the_cause(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(saved(tmp_path, content))


def test_a_row_past_the_limit_is_refused_even_when_compressed(tmp_path):
    with pytest.raises(InputError, match=r"t.csv:2: the row is over the limit"):
        read(saved(tmp_path, gzip.compress(b"text,label,score\n" + b"x" * (3 * MAX_ROW_CHARACTERS))))


@given(st.lists(st.text(" ab,;|\t\n'\"é"), min_size=1, max_size=5), st.sampled_from(",;|"))
def test_what_the_csv_module_writes_comes_back(texts, separator):
    rows = [(text, "x", 1.0) for text in [*texts, "a"]]
    Location("memory://any.csv").write(table(separator, rows=rows))
    assert read("memory://any.csv") == [(text.strip(), label, score) for text, label, score in rows]


@pytest.mark.parametrize(("name", "rows"), [("emobank/emobank.csv", 10_062), ("banking77/train.csv", 10_003)])
def test_public_tables_have_their_published_sizes(name, rows):
    path = shared_path(f"data/{name}")
    assert len(list(read_table(Location(str(path)), TableData(train=str(path)), ["text"], [], True))) == rows
