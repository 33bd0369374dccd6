"""Reads documents for language modelling: each line of a text file, or a field of each JSON line."""

import itertools
from collections.abc import Iterator

from train_entry.data.cells import text_of
from train_entry.data.json_lines import read_json_lines
from train_entry.data.tables import is_json_lines
from train_entry.data.text import read_lines
from train_entry.storage import Location


def read_documents(file: Location, field: str, encoding: str | None) -> Iterator[str]:
    """Streams the file's documents, stripped, and leaves out blank ones."""
    lines = read_lines(file, encoding)
    blank = 0
    while (first_line := next(lines, None)) is not None and not first_line.strip():
        blank += 1
    # The lines that were read go back, so that errors give the right line numbers.
    lines = itertools.chain(itertools.repeat("", blank), [first_line or ""], lines)
    if is_json_lines(file, first_line or ""):
        lines = (text_of(row, field) for row in read_json_lines(str(file), lines, [field]))
    return filter(None, map(str.strip, lines))
