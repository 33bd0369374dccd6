"""Reads lines that hold a label and a text without a header, as fastText's and TREC's files do."""

import re
from collections.abc import Iterator

from train_entry.data.tables.rows import Request, Row, find_columns
from train_entry.data.text import read_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

_FASTTEXT_LABEL = re.compile(r"(?<!\S)__label__(\S+)[ \t]*")
_TREC_LINE = re.compile(r"\s*([^\W\d][\w-]*:[\w-]+)(?:[ \t]+(.*)|$)")


def has_label_lines(opening: list[str], request: Request) -> bool:
    """Returns whether a file with these first lines is in fastText's or TREC's format."""
    filled, layout = list(filter(str.strip, opening)), request.layout
    if not filled or layout.separator or (not layout.header and all(map(str.isdecimal, request.columns))):
        return False
    if _FASTTEXT_LABEL.search(filled[0]):
        return True
    return bool(_TREC_LINE.match(filled[0])) and 2 * sum(map(bool, map(_TREC_LINE.match, filled))) > len(filled)


def read_label_lines(file: Location, opening: list[str], request: Request) -> Iterator[Row]:
    """Streams a row with the cells `text` and `label` for each line with text. Several labels are joined by commas."""
    is_fasttext = bool(_FASTTEXT_LABEL.search(next(filter(str.strip, opening))))
    # The file names no columns, so its two answer to whatever names the experiment uses.
    names = dict.fromkeys(request.inputs[:1], "text") | dict.fromkeys(request.labels[:1], "label")
    names |= find_columns([column for column in request.columns if column not in names], ["text", "label"], str(file))
    name = str(file)
    for number, line in enumerate(read_lines(file, request.layout.encoding), start=1):
        if not line.strip():
            continue
        if is_fasttext:
            parts = _FASTTEXT_LABEL.split(line)
            label, text = ",".join(parts[1::2]), "".join(parts[::2])
        elif found := _TREC_LINE.match(line):
            label, text = found[1], found[2] or ""
        else:
            label, text = "", line
        if request.labels and not label:
            example = "__label__name" if is_fasttext else "COARSE:fine"
            raise InputError(f"{name}:{number}: {quoted(line)} has no label. Start it with one, such as {example}.")
        yield Row(name, number, {"text": text.strip(), "label": label}, names)
