"""Reads the sentences of a CoNLL-U file."""

import re
from collections.abc import Iterator

from train_entry.data.tagged.sentences import Sentence, TaggedData, check_column, check_length, missing_tag, sentence_at
from train_entry.data.text import extension, read_line_batches
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

_FORM, _UPOS, _XPOS, _WIDTH = 1, 3, 4, 10
_WORD_LINE = re.compile(r"\d+([-.]\d+)?\t([^\t]*\t){8}[^\t]*\t*")
_WORD_NUMBER = re.compile(r"\d{1,9}([-.]\d+)?")


def is_conllu(file: Location, opening: list[str]) -> bool:
    """Returns whether a file is CoNLL-U, by its name or by its first lines."""
    return extension(file) == "conllu" or any(map(_WORD_LINE.fullmatch, opening[:200]))


def read_conllu(file: Location, config: TaggedData, labelled: bool) -> Iterator[Sentence]:
    """Streams the sentences, without their comments, ranges of words and empty nodes."""
    name = str(file)
    word_at = check_column(name, "token_column", _FORM if config.token_column is None else config.token_column, _WIDTH)
    tag_at = _UPOS if config.tag_column is None or not labelled else config.tag_column
    no_tag = ("", "_") if tag_at in (_UPOS, _XPOS) else ("",)
    if check_column(name, "tag_column", tag_at, _WIDTH) == word_at and labelled:
        raise InputError(f"{name}: data.token_column and data.tag_column are one column. Change one of them.")
    words: list[str] = []
    tags: list[str] = []
    number = start = 0
    for batch in read_line_batches(file, config.encoding):
        for line in batch:
            number += 1
            cells = line.strip().split("\t")
            if len(cells) != _WIDTH or cells[0] != str(len(words) + 1):
                is_blank = not line.strip()
                if not is_blank and not (cells := _word_cells(name, number, line)):
                    continue
                if words and (is_blank or int(cells[0]) == 1):  # the blank line may be missing
                    yield sentence_at(name, start, words, tags if labelled else None)
                    words, tags = [], []
                if is_blank:
                    continue
                if int(cells[0]) != len(words) + 1:
                    raise InputError(
                        f"{name}:{number}: expected word {len(words) + 1} of a sentence, found word {cells[0]}."
                    )
            if not words:
                start = number
            words.append(cells[word_at].strip(" ") or cells[word_at])
            if labelled:
                if (tag := cells[tag_at].strip()) in no_tag:
                    raise missing_tag(name, number)
                tags.append(tag)
        check_length(name, start, words)
    if words:
        yield sentence_at(name, start, words, tags if labelled else None)


def _word_cells(file: str, number: int, line: str) -> list[str]:
    """Returns the cells of a word's line, and none for a comment, a range of words or an empty node."""
    if line.lstrip().startswith(("#", '"#')):
        return []
    cells = line.strip().split("\t") if "\t" in line else line.split()
    if len(cells) != _WIDTH or not _WORD_NUMBER.fullmatch(cells[0].strip()):
        raise InputError(f"{file}:{number}: a CoNLL-U row has a word number and 9 more columns: {quoted(line)}.")
    return cells if cells[0].strip().isdecimal() else []
