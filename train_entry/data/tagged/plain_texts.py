"""Reads texts that are to be tagged and are not yet split into words."""

import functools
import re
from collections.abc import Iterator
from typing import Any

from train_entry.data.files import Format
from train_entry.data.reading import inform, without_notes
from train_entry.data.tables.cells import text_of
from train_entry.data.tables.reader import read_rows
from train_entry.data.tables.rows import Request, Row
from train_entry.data.tagged.sentences import MAX_SENTENCE_WORDS, Sentence, TaggedData
from train_entry.data.text import extension, read_lines
from train_entry.errors import InputError
from train_entry.storage import Location

_WITHOUT_SPACES = r"\p{Han}\p{Hiragana}\p{Katakana}"
_LETTERS = rf"[\w--[{_WITHOUT_SPACES}]]+"
_WORD = "|".join(
    [
        r"""(?:https?://|www\.)[^\s<>"]*[\w/]""",
        r"[\w.+-]{1,64}@\w[\w-]*(?:\.\w+)+",
        r"(?:\p{Lu}\.){2,}",  # U.S.
        r"\d+(?:[.,:]\d+)+",
        rf"[@#]?{_LETTERS}(?:-{_LETTERS}|['\u2019](?![sS]\b){_LETTERS})*",
        r"(?<=\w)['\u2019][sS]\b",
        r"\.{2,}",
        r"(?=\S)\X",
    ]
)


def sentence_of_text(row: Row, text: str, config: TaggedData) -> Sentence:
    """Splits a text into words. Punctuation is parted from them, as it is in tagged corpora."""
    offsets = [match.span() for match in _pattern(config.word_pattern).finditer(text) if match[0]]
    if len(offsets) > MAX_SENTENCE_WORDS:
        raise row.error(f"the text is over the limit of {MAX_SENTENCE_WORDS:,} words. Cut it into several.")
    return Sentence(row, [text[start:end] for start, end in offsets], None, text, offsets)


def read_lines_as_texts(file: Location, config: TaggedData) -> Iterator[Sentence]:
    """Streams a text for each line that is not blank."""
    name = str(file)
    inform(f"{name}: each line is read as a text.")
    for number, line in enumerate(read_lines(file, config.encoding), start=1):
        if line.strip():
            yield sentence_of_text(Row(name, number, {"text": line}, {}), line, config)


def has_column_of_texts(file: Location, kind: Format, config: TaggedData) -> bool:
    """Tells whether the file is a table that has `data.text`, and no words."""

    def has(column: str) -> bool:
        try:
            return any(without_notes(read_rows(file, kind, Request(config, [column], every_row=True))))
        except InputError:
            return False

    is_table = kind != "text" or extension(file) in ("csv", "tsv") or config.separator is not None
    return is_table and has(config.text) and not has(config.tokens)


def read_column_of_texts(file: Location, kind: Format, config: TaggedData) -> Iterator[Sentence]:
    """Streams a text for each row, empty ones too. A text keeps its spaces, so that offsets fit the cell."""
    for row in read_rows(file, kind, Request(config, [config.text], every_row=True)):
        row.is_labelled, cell = False, row[config.text]
        yield sentence_of_text(row, cell if isinstance(cell, str) else text_of(row, config.text), config)


@functools.cache
def _pattern(own: str | None) -> Any:
    import regex  # Python's own \w leaves out the vowel signs of scripts such as Devanagari

    return re.compile(own) if own else regex.compile(_WORD, regex.VERSION1)
