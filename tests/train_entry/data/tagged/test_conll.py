import gzip
import json

import pytest

from tests.support.shared import shared_path
from train_entry import InputError
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import TaggedData
from train_entry.storage import Location

SENTENCES = [(["#tag", "None", "café"], ["B-x-y", "O", "O"]), (["#", "_", '"'], ["O", "O", "I-z"])]
CLEAN = "\n".join("".join(f"{w}\t{t}\n" for w, t in zip(*sentence, strict=True)) for sentence in SENTENCES)


def conllu(extra=""):
    rows = [
        [f"{n}\t{w}\t_\t{t}\t_\t_\t0\t_\t_\t_\n" for n, (w, t) in enumerate(zip(*s, strict=True), 1)] for s in SENTENCES
    ]
    return "".join("# text = a b\n" + first + extra + "".join(rest) + "\n" for first, *rest in rows)


def read(folder, content, labelled=True, **keys):
    (folder / "f.txt").write_bytes(content if isinstance(content, bytes) else content.encode())
    found = read_sentences(Location(str(folder / "f.txt")), TaggedData(train="x", **keys), labelled)
    return [(sentence.words, sentence.tags) for sentence in found]


VARIANTS = {
    "clean": CLEAN,
    "spaces": CLEAN.replace("\t", "   "),
    "more columns": CLEAN.replace("\t", " NN I-NP "),
    "crlf, bom, no final newline": "\ufeff" + CLEAN.replace("\n", "\r\n").rstrip(),
    "utf-16": CLEAN.encode("utf-16"),
    "gzip": gzip.compress(CLEAN.encode()),
    "a lone tab between sentences": CLEAN.replace("\n\n", "\n\t\n"),
    "blank lines and trailing tabs": "\n" + CLEAN.replace("\n", "\t\n") + "\n\n",
    "docstart with no blank line": "-DOCSTART- -X- O O\n" + CLEAN,
    "comments": "# sent_id = 1\n" + CLEAN.replace("\n\n", "\n\n# second\n"),
    "header": "Token\tTag\n" + CLEAN,
    "conllu": conllu(),
    "conllu with ranges and empty nodes": conllu("2-3\tx" + "\t_" * 8 + "\n1.1\ty" + "\t_" * 8 + "\n"),
    "conllu with no blank lines": conllu().replace("\n\n", "\n"),
    "json lines": "".join(json.dumps({"Tokens": words, "tags": tags}) + "\n" for words, tags in SENTENCES),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_a_saved_file_reads_as_the_clean_one(tmp_path, variant):
    assert read(tmp_path, VARIANTS[variant]) == SENTENCES
    assert read(tmp_path, VARIANTS[variant], labelled=False) == [(words, None) for words, _ in SENTENCES]


def test_what_only_looks_like_a_comment_a_word_or_columns(tmp_path):
    assert read(tmp_path, "#love=life\tO\na\tO\n")[0][0] == ["#love=life", "a"]
    assert read(tmp_path, "id\tword\ttag\n1\ta\tX\n", token_column=1) == [(["a"], ["X"])]
    with pytest.raises(InputError, match="may be sentences or columns"):
        read(tmp_path, "John lives here\nMary left early\n", labelled=False)


def test_chosen_columns_and_bare_words(tmp_path):
    assert read(tmp_path, "1 a X p\n2 b Y q\n", token_column=1, tag_column=2) == [(["a", "b"], ["X", "Y"])]
    assert read(tmp_path, "#\nb\n\n#c\n", labelled=False, token_column=1) == [(["#", "b"], None), (["#c"], None)]
    assert read(tmp_path, "a\tO\n \tO\n\u200b\tO\nNew York\tO\n")[0][0] == ["a", " ", "\u200b", "New York"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("\n\n", "has no sentences"),
        (CLEAN + "word\n", "f.txt:8: this row has 1 columns, and most have 2"),
        ("a,O\nb,O\n", "f.txt:1: the row has no tag"),
        (conllu().replace("B-x-y", "_"), "f.txt:2: the word has no tag"),
        (conllu().replace("\n2\t", "\n\n2\t"), "f.txt:4: expected word 1"),
        ('{"tokens": ["a", "b"], "tags": ["O"]}', "f.txt:1: there are 2 tokens and 1 tags"),
        ('{"tokens": "a b", "tags": ["O"]}', "f.txt:1: tokens must be a list"),
        ('{"tokens": ["a"], "ner_tags": [0]}', "no column 'tags'. Did you mean 'ner_tags'"),
    ],
)
def test_a_bad_file_names_the_line(tmp_path, content, message):
    with pytest.raises(InputError, match=message):
        read(tmp_path, content)


@pytest.mark.parametrize(
    ("name", "sentences", "words"),
    [
        ("wnut17/wnut17train.conll", 3394, None),
        ("wnut17/emerging.dev.conll", 1009, None),
        ("wnut17/emerging.test.annotated", 1287, None),
        ("ud_ewt/en_ewt-ud-dev.conllu", 2001, 25_147),
        ("ud_ewt/en_ewt-ud-test.conllu", 2077, 25_094),
    ],
)
def test_public_files_have_their_published_sizes(tmp_path, name, sentences, words):
    content = shared_path(f"data/{name}").read_bytes()
    found = read(tmp_path, content)
    assert len(found) == sentences
    assert sum(len(each) for each, _ in found) == (words or sum(bool(line.strip()) for line in content.split(b"\n")))
