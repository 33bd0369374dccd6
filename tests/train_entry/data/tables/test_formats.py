"""Tables and corpora in formats other than plain CSV, and CSV without a proper header."""

import csv
import datetime
import decimal
import gzip
import io
import json
import logging
import tracemalloc

import openpyxl
import pyarrow
import pyarrow.ipc
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.data.language.documents import CorpusData, read_documents
from train_entry.data.reading import Reading
from train_entry.data.tables.json_rows import read_json_array, read_json_lines
from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import TableData
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import TaggedData
from train_entry.storage import Location

ROWS = [("the kiln is hot, at last", 1), ("no glaze left", 0), ("a fine blue bowl", 1)]
OBJECTS = [{"text": text, "label": label} for text, label in ROWS]
TABLE = pyarrow.Table.from_pylist(OBJECTS)


def saved(content, name="t"):
    (file := Location(f"memory://formats/{name}")).write(content)
    return file


def rows_of(content, text="text", label="label", labelled=True, **keys):
    return read_table(saved(content), TableData(train="x", **keys), [text], [label], labelled)


def read(content, text="text", label="label", **keys):
    return [(row[text], row[label]) for row in rows_of(content, text, label, **keys)]


def warnings_of(rows):
    reading = Reading()
    return list(reading.run(rows)), [note for level, note in reading.notes if level == logging.WARNING]


def parquet(table):
    pyarrow.parquet.write_table(table, sink := io.BytesIO(), row_group_size=2)
    return sink.getvalue()


def arrow(table, new=pyarrow.ipc.new_stream, compression=None):
    with new(sink := io.BytesIO(), table.schema, options=pyarrow.ipc.IpcWriteOptions(compression=compression)) as out:
        out.write_table(table, max_chunksize=2)
    return sink.getvalue()


def workbook(**sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
    book.save(sink := io.BytesIO())
    return sink.getvalue()


FORMATS = {
    "json array": json.dumps(OBJECTS),
    "json array, indented and gzipped": gzip.compress(json.dumps(OBJECTS, indent=2).encode("utf-8-sig")),
    "json lines with spaces": "".join(json.dumps(each).replace("{", "{ ") + "\n" for each in OBJECTS),
    "parquet": parquet(TABLE),
    "arrow stream": arrow(TABLE),
    "arrow file": arrow(TABLE, pyarrow.ipc.new_file),
    "feather": arrow(TABLE, pyarrow.ipc.new_file, "lz4"),
    "arrow dictionary": arrow(TABLE.set_column(0, "text", TABLE["text"].dictionary_encode()), compression="zstd"),
    "workbook": workbook(
        notes=[["read me"]], data=[["Pots, 2021"], [], [None, "Text", "Label"], *([None, *r] for r in ROWS)]
    ),
}


@pytest.mark.parametrize("name", FORMATS)
def test_every_format_gives_the_same_rows_and_documents(name):
    assert read(FORMATS[name]) == ROWS
    assert list(read_documents(saved(FORMATS[name]), CorpusData(train="x"))) == [text for text, _ in ROWS]


@pytest.mark.parametrize("name", ["json array", "parquet", "arrow stream", "arrow file", "workbook"])
def test_a_file_that_is_cut_short_is_refused(name):
    with pytest.raises(InputError, match=r"not JSON|is not a whole"):
        read(FORMATS[name][:-20])


def test_a_corpus_is_a_table_only_by_its_name():
    content = 'id,body\n1,"clay, wet\nand cold"\n2,\n3,fired twice\n'
    documents = read_documents(saved(content, "c.csv"), CorpusData(train="x", text="body"))
    assert list(documents) == ["clay, wet\nand cold", "fired twice"]
    lines = read_documents(saved(content, "c.txt"), CorpusData(train="x", text="body"))
    assert list(lines) == content.splitlines()


def test_a_workbook_with_two_fitting_sheets_needs_the_key():
    content = workbook(one=[["text", "label"], ROWS[0]], two=[["text", "label"], ROWS[1]])
    with pytest.raises(InputError, match=r"'one', 'two' all have the columns. Set data.sheet"):
        read(content)
    with pytest.raises(InputError, match=r"no sheet 'twoo' .*Did you mean 'two'"):
        read(content, sheet="twoo")
    assert read(content, sheet="two") == [ROWS[1]]


def test_a_sheet_keeps_its_empty_rows_for_predict_and_may_have_no_header():
    rows = rows_of(workbook(one=[["text"], ["a"], [], ["b"], [""]]), labelled=False)
    assert [(row.line, row["text"]) for row in rows] == [(2, "a"), (3, ""), (4, "b")]
    assert read(workbook(one=ROWS), "0", "1", header=False) == ROWS


def test_an_old_workbook_is_named():
    with pytest.raises(InputError, match=r"old \(.xls\).*Save it as .xlsx"):
        read(b"\xd0\xcf\x11\xe0\xa1\xb1\x1a\xe1" + bytes(100))


def test_cells_of_binary_formats_can_be_printed_as_json():
    when = datetime.datetime(2021, 3, 4, 5, 6)
    cells = {"text": b"a", "label": 1, "at": when, "price": decimal.Decimal("1.5"), "image": {"data": b"\xff\xd8"}}
    [row] = rows_of(parquet(pyarrow.Table.from_pylist([cells])))
    printed = {"text": "a", "label": 1, "at": "2021-03-04T05:06:00"}
    assert row.cells == printed | {"price": 1.5, "image": {"data": {"bytes": 2}}}
    [row] = rows_of(workbook(one=[["text", "label", "at"], ["a", 1, when]]))
    assert row.cells == printed


CLASS_LABEL = {"_type": "ClassLabel", "names": ["O", "B-POT"]}


@pytest.mark.parametrize("write", [parquet, arrow])
@pytest.mark.parametrize(
    "tags", [[CLASS_LABEL], *({"_type": kind, "feature": CLASS_LABEL} for kind in ("Sequence", "List", "LargeList"))]
)
def test_class_labels_in_the_metadata_are_declared(write, tags):
    features = {"label": CLASS_LABEL | {"names": ["bad", "good"]}, "tags": tags}
    table = pyarrow.table({"text": ["a jug"], "label": [1], "tokens": [["a", "jug"]], "tags": [[0, 1]]})
    content = write(table.replace_schema_metadata({"huggingface": json.dumps({"info": {"features": features}})}))
    reading = Reading()
    assert [row["label"] for row in reading.run(rows_of(content))] == [1] and reading.label_names == ["bad", "good"]
    reading = Reading()
    [sentence] = reading.run(read_sentences(saved(content), TaggedData(train="x"), True))
    assert (sentence.words, sentence.tags, reading.label_names) == (["a", "jug"], ["0", "1"], ["O", "B-POT"])


@pytest.mark.parametrize(
    ("content", "text", "label", "expected"),
    [
        ("k1\t1\t\thot kiln\nk2\t0\t*\tcold kiln\n", "3", "1", [("hot kiln", "1"), ("cold kiln", "0")]),
        (
            "1\tred, blue, green\n0\tdull, grey, flat\n",
            "1",
            "0",
            [("red, blue, green", "1"), ("dull, grey, flat", "0")],
        ),
        ('"3","Pots; pans","a, b"\n"3","---","c"\n', "1", "0", [("Pots; pans", "3"), ("---", "3")]),
    ],
)
def test_a_file_without_a_header(content, text, label, expected):
    with pytest.raises(InputError, match=r"t:1: .*set data.header: false"):
        read(content)
    with pytest.raises(InputError, match="give each column by its number"):
        read(content, header=False)
    assert read(content, text, label, header=False) == expected


def test_cells_that_spill_into_unnamed_columns():
    rows, [warning] = warnings_of(rows_of("label,text,,\na,plain,,\nb,clay, sand,\n"))
    assert [row["text"] for row in rows] == ["plain", "clay, sand"] and "t:3: 1 rows" in warning
    with pytest.raises(InputError, match="t:3: 1 rows have cells in columns without a name"):
        read("text,label,\nplain,a,\nclay, sand,b\n")
    [row] = Reading(is_lenient=True).run(rows_of("text,label,\nplain,a,check this\n"))
    assert row.cells == {"text": "plain", "label": "a"}


def test_notes_do_not_grow_with_the_file():
    rows, [warning] = warnings_of(rows_of("text,label\na,b\n" * 500))
    assert len(rows) == 500 and "t:3 repeats the header" in warning


def test_a_table_in_a_markdown_fence():
    assert read("```csv\ntext,label\na,b\n```\n") == [("a", "b")]


def test_lines_that_start_with_their_label():
    assert read("THING:pot What is a crock ?\n\nNUM:heat How hot, then ?\n") == [
        ("What is a crock ?", "THING:pot"),
        ("How hot, then ?", "NUM:heat"),
    ]
    assert read("__label__a __label__b wet clay\ndry clay __label__c\n") == [("wet clay", "a,b"), ("dry clay", "c")]
    with pytest.raises(InputError, match=r"t:2: 'dry clay' has no label"):
        read("__label__a wet clay\ndry clay\n")


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('[{"text": "a", "label": 1},\n {"text": "b"}]', "t:2: there is no column 'label'"),
        ('[{"text": "a", "label": 1},\n\n 7]', "t:3: expected a JSON object, found 7"),
        ('[{"text": "a", "label": 1}\n {"text": "b"}]', "t:2: not JSON .expected a comma"),
        ('[{"text": "a",\n "label": one}]', "t:2: not JSON"),
        ('[{"text": "a", "label": 1}', "the array is not closed"),
        ('[{"text": "' + "a" * 8_300_000, "t:1: the row is over the limit"),
        ("text,label\n" + f'"{"a" * 999}\n",' * 9000, "t:2: the row is over the limit"),
    ],
    ids=range(7),
)
def test_a_bad_record_names_its_line(content, message):
    with pytest.raises(InputError, match=message):
        read(content)


@pytest.mark.parametrize(
    ("start", "row", "end"),
    [("text\tlabel\n", "{}\t1\n", ""), ("[", '{{"text": "{}", "label": 1}},', '{"text": "a", "label": 1}]')],
)
def test_memory_is_a_fraction_of_the_file(tmp_path, start, row, end):
    (tmp_path / "t").write_text(start + row.format("clay " * 2000) * 1600 + end)
    tracemalloc.start()
    try:
        count = sum(1 for _ in read_table(Location(str(tmp_path / "t")), TableData(train="x"), ["text"], [], True))
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert count >= 1600 and peak < (tmp_path / "t").stat().st_size / 2


VALUES = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\]},\né😊', max_size=30)


@given(
    st.lists(st.fixed_dictionaries({"text": VALUES | st.lists(VALUES)}), max_size=4), st.integers(1, 9), st.booleans()
)
def test_json_comes_back_wherever_its_pieces_are_cut(objects, size, indented):
    text = json.dumps(objects, indent=1 if indented else None)
    pieces = (text[start : start + size] for start in range(0, len(text), size))
    assert [row.cells for row in read_json_array("f", pieces, ["text"])] == objects
    assert [row.cells for row in read_json_lines("f", map(json.dumps, objects), ["text"])] == objects


WORDS = st.lists(st.text('ab,:"é', min_size=1), min_size=1, max_size=4).map(" ".join)


@given(st.lists(st.tuples(WORDS, st.sampled_from(["A:b", "C:d"])), min_size=1), st.sampled_from(["", "__label__"]))
def test_label_lines_come_back(rows, prefix):
    assert read("".join(f"{prefix}{label} {text}\n" for text, label in rows)) == rows


@given(st.lists(st.tuples(WORDS, st.sampled_from("01")), min_size=1), st.booleans())
def test_a_tsv_from_a_spreadsheet_comes_back_with_or_without_a_header(rows, header):
    csv.writer(text := io.StringIO(), delimiter="\t").writerows([("0", "1"), *rows] if header else rows)
    assert read(text.getvalue(), "0", "1", header=header) == rows
