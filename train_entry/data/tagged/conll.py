"""Reads sentences from plain CoNLL columns, and from lines that are whole sentences."""

from collections.abc import Iterator

from train_entry.data.reading import warn
from train_entry.data.tagged.conll_layout import DOCUMENT_START, Layout, choose_columns, is_header, is_prose
from train_entry.data.tagged.plain_texts import read_lines_as_texts
from train_entry.data.tagged.sentences import Sentence, TaggedData, check_length, missing_tag, sentence_at
from train_entry.data.text import read_line_batches
from train_entry.errors import InputError, quoted
from train_entry.storage import Location


def read_columns(file: Location, opening: list[str], config: TaggedData, labelled: bool) -> Iterator[Sentence]:
    """Returns the stream of a text file's sentences. `opening` holds its first lines."""
    layout = Layout.of(opening)
    if not labelled and is_prose(str(file), opening, layout, config):
        return read_lines_as_texts(file, config)
    word_at, tag_at = choose_columns(str(file), opening, layout, config, labelled)
    return _columns(file, config.encoding, layout, word_at, tag_at, labelled)


def _columns(
    file: Location, encoding: str | None, layout: Layout, word_at: int, tag_at: int, labelled: bool
) -> Iterator[Sentence]:
    name, width = str(file), layout.width
    separator, other_separator = "\t " if layout.tabbed else " \t"
    words: list[str] = []
    tags: list[str] = []
    number = start = headers = 0
    for batch in read_line_batches(file, encoding):
        for line in batch:
            number += 1
            cells = line.split(separator)
            # Nearly every line is a plain word inside a sentence, and needs none of the checks below.
            if (
                words
                and len(cells) == width
                and other_separator not in line
                and "" not in cells
                and cells[0] != DOCUMENT_START
                and (tag := cells[tag_at].strip())
            ):
                words.append(cells[word_at])
                tags.append(tag)
                continue
            if layout.is_blank(line) or (cells := layout.cells(line))[0] == DOCUMENT_START:
                if words:
                    yield sentence_at(name, start, words, tags if labelled else None)
                    words, tags = [], []
                continue
            if not words and layout.is_comment(line, cells):
                continue
            if len(cells) != width:
                raise InputError(
                    f"{name}:{number}: this row has {len(cells)} columns, and most have {width}: {quoted(line)}. "
                    "Write one word a line, with a blank line after each sentence."
                )
            if not start and is_header(cells):
                headers += 1
                if headers == 1:
                    warn(f"{name}:{number} is taken for a header, and is left out.")
                continue
            if not (tag := cells[tag_at].strip()) and labelled:
                raise missing_tag(name, number)
            if not words:
                start = number
            words.append(cells[word_at].strip(" ") or cells[word_at])
            tags.append(tag)
        check_length(name, start, words)
    if words:
        yield sentence_at(name, start, words, tags if labelled else None)
