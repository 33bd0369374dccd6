"""Tagged sentences whose columns are in an unusual order, or that come as a table or as plain text."""

import csv
import io
import json
import logging

import openpyxl
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import given
from hypothesis import strategies as st

from train_entry import InputError
from train_entry.data.reading import Reading
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import TaggedData
from train_entry.storage import Location

SENTENCES = [
    (["Ines", "Varga", "fired", '"', "pots"], ["B-PER", "I-PER", "O", "O", "O"]),
    (["in", '"', "Tarn", ",", "twice"], ["O", "O", "B-LOC", "O", "O"]),
]
UNTAGGED = [(words, None) for words, _ in SENTENCES]


def columns(line, between="\n", sentences=SENTENCES):
    return between.join(
        "".join(
            line.format(s=s, n=n, word=word, tag=tag, who="-" if tag == "O" else "kim") + "\n"
            for n, (word, tag) in enumerate(zip(*sentence, strict=True), start=1)
        )
        for s, sentence in enumerate(sentences)
    )


def word_rows(repeat_number, sentences=SENTENCES):
    return [
        [s if repeat_number or n == 0 else None, word, "NN", tag]
        for s, sentence in enumerate(sentences)
        for n, (word, tag) in enumerate(zip(*sentence, strict=True))
    ]


def table(header, rows, separator=","):
    csv.writer(text := io.StringIO(), delimiter=separator).writerows([header, *rows] if header else rows)
    return text.getvalue()


def read_with_warnings(content, labelled=True, lenient=False, **keys):
    (file := Location("memory://shapes/f")).write(content)
    reading = Reading(is_lenient=lenient)
    found = [
        (each.words, each.tags) for each in reading.run(read_sentences(file, TaggedData(train="x", **keys), labelled))
    ]
    return found, " ".join(note for level, note in reading.notes if level == logging.WARNING)


def read(content, labelled=True, **keys):
    found, warnings = read_with_warnings(content, labelled, **keys)
    assert not warnings
    return found


SHAPES = {
    "index first": columns("{n}\t{word}\t{tag}"),
    "tag first": columns("{tag}\t{word}"),
    "tag first, with spaces": columns("{tag} {word}"),
    "sentence numbers, with bare quotation marks": "sentence_id\twords\tlabels\n" + columns("{s}\t{word}\t{tag}", ""),
    "sentence cells that are empty": table(["Sentence #", "Word", "POS", "Tag"], word_rows(False)),
    "json array": json.dumps([{"tokens": words, "tags": tags} for words, tags in SENTENCES]),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_shape_that_is_evident_needs_no_key(shape):
    assert read(SHAPES[shape]) == SENTENCES
    assert read(SHAPES[shape], labelled=False) == UNTAGGED


def test_a_last_column_of_annotators_is_refused():
    content = columns("{n}\t{word}\t{tag}\t-\t{who}")
    with pytest.raises(InputError, match=r"f:1: the last column holds 'kim', '-'.*Column 2 .*data.tag_column"):
        read(content)
    assert read(content, tag_column=2) == SENTENCES


@pytest.mark.parametrize(
    ("content", "problem", "keys"),
    [
        ("#\tsource\n" + columns("{n}\t{word}\t{tag}\tO"), "f:2: two columns hold tags", {"tag_column": 2}),
        (columns("{word}\t{tag}\tB-part"), "two columns hold tags", {"tag_column": 1}),
        (columns("{word}\t{tag}\tB-NP"), "two columns hold tags", {"tag_column": 1}),
        (columns("{word}\t{tag}\tx{n}"), "two columns hold tags", {"tag_column": 1}),
        (columns("{s}\t{word}\t{tag}"), "the words", {"token_column": 1}),
        (columns("hu:{word}\t{tag}"), "start with a language code", {"word_prefix": "hu:"}),
        (columns("hu:{word}\t{tag}"), "start with a language code", {"word_prefix": "[a-z-]+:"}),
        (table(["sent_id", "word", "tag", "ner"], word_rows(True)), "may each hold the tags", {"tags": "ner"}),
    ],
    ids=range(8),
)
def test_a_guess_that_may_be_wrong_is_refused_until_its_key_decides(content, problem, keys):
    with pytest.raises(InputError, match=f"{problem}.*data.{next(iter(keys))}"):
        read(content)
    assert read(content, **keys) == SENTENCES
    assert read_with_warnings(content, lenient=True)[1]


@pytest.mark.parametrize(
    ("content", "problem", "keys"),
    [
        ("DT\tthe\nNN\tkiln\n\nDT\ta\nNN\tpots\n", "the words look like tags", {"token_column": 1, "tag_column": 0}),
        ("the\tDT\tthe\nkiln\tNN\tkiln\n\na\tDT\ta\npots\tNN\tpot\n", "as lemmas do", {"tag_column": 1}),
        ("7\tthe\tDT\n3\tkiln\tNN\n\n9\ta\tDT\n5\tpots\tNN\n", "all numbers", {"token_column": 1}),
    ],
    ids=range(3),
)
def test_parts_of_speech_in_an_unusual_column_are_refused_until_a_key_names_it(content, problem, keys):
    with pytest.raises(InputError, match=problem):
        read(content)
    assert read(content, **keys) == [(["the", "kiln"], ["DT", "NN"]), (["a", "pots"], ["DT", "NN"])]


def test_the_chunks_of_conll_2003_are_no_rival_to_its_entities():
    assert read(columns("{word} NN B-NP {tag}")) == SENTENCES


def test_a_file_of_one_long_sentence_is_warned_of():
    assert "is read as one sentence" in read_with_warnings(columns("{s}\t{word}\t{tag}", "") * 20, token_column=1)[1]


def test_a_table_of_words_with_other_headings_names_its_keys():
    content = table(["utt", "w", "pos", "bio"], word_rows(True))
    with pytest.raises(InputError, match=r"data\.sentence"):
        read(content)
    with pytest.raises(InputError, match=r"no column 'utterance'.*The columns are: utt, w, pos, bio"):
        read(content, sentence="utterance")
    with pytest.raises(InputError, match=r"Set data\.tokens to one of: w, pos, bio"):
        read(content, sentence="utt")
    assert read(content, sentence="utt", tokens="w", tags="bio") == SENTENCES
    assert read(table(None, word_rows(True)), sentence="0", header=False) == SENTENCES


def test_tables_of_words_in_binary_formats():
    header, book = ["sentence", "word", "pos", "tag"], openpyxl.Workbook()
    for row in [header, *word_rows(False)]:
        book.active.append(row)
    book.save(sink := io.BytesIO())
    assert read(sink.getvalue()) == SENTENCES
    rows = [dict(zip(header, row, strict=True)) for row in word_rows(False)]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), sink := io.BytesIO())
    assert read(sink.getvalue(), sentence="sentence") == SENTENCES


@pytest.mark.parametrize(
    "content",
    ["Ines fired pots\n\nTarn lies north\n", "Ines fired pots .\nIt rained\nThey all cracked in two\n", "One line\n"],
)
def test_plain_sentences_keep_every_word(content):
    expected = [(line.split(), None) for line in content.splitlines() if line]
    assert read(content, labelled=False) == read(content, labelled=False, token_column=1) == expected


WORD = st.text('abZ1#",é-_', min_size=1, max_size=4).filter(lambda word: word != "#")
TAGGED = st.lists(
    st.lists(st.tuples(WORD, st.sampled_from(["O", "B-X", "I-X"])), min_size=1, max_size=4).map(
        lambda pairs: tuple(map(list, zip(*pairs, strict=True)))
    ),
    min_size=1,
    max_size=4,
)


@given(TAGGED, st.sampled_from(["{word}\t{tag}", "{word} {tag}", "{n}\t{word}\t_\t{tag}" + "\t_" * 6]))
def test_columns_come_back(sentences, line):
    assert read_with_warnings(columns(line, sentences=sentences))[0] == sentences


@given(TAGGED, st.sampled_from(",;\t"), st.booleans())
def test_a_table_of_words_comes_back(sentences, separator, repeat_number):
    content = table(["sent_id", "token", "pos", "ner"], word_rows(repeat_number, sentences), separator)
    assert read_with_warnings(content)[0] == sentences
