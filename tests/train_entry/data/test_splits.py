"""The split column is read from `data.train` alone."""

import json

import pytest

from train_entry.data.tables.reader import read_table
from train_entry.data.tables.rows import TableData
from train_entry.data.tagged.reader import read_sentences
from train_entry.data.tagged.sentences import TaggedData


def table_rows(path, config, labelled):
    return read_table(path, config, ["text"], ["label"], labelled)


def sentence_rows(path, config, labelled):
    return [sentence.row for sentence in read_sentences(path, config, labelled)]


@pytest.mark.parametrize(("section", "read"), [(TableData, table_rows), (TaggedData, sentence_rows)])
def test_the_training_file_is_not_split_when_it_is_named_again_or_read_without_labels(tmp_path, section, read):
    file, cells = tmp_path / "rows.jsonl", {"text": "a", "label": "b", "tokens": ["a"], "tags": ["O"]}
    file.write_text("".join(json.dumps(cells | {"part": part}) + "\n" for part in ("train", "dev")))
    config = section(train=str(file), test=str(file), split_column="part")
    assert config.train == config.test
    assert [row.split for row in read(config.train, config, True)] == ["train", "val"]
    assert [row.split for row in read(config.test, config, True)] == [None, None]
    assert [row.split for row in read(config.train, config, False)] == [None, None]
