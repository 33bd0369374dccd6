"""Reads documents for language modelling: each line of a text file, or a column of a table."""

import operator
from collections.abc import Iterator

from train_entry.data.files import detect_format
from train_entry.data.reading import leave_out
from train_entry.data.tables.cells import text_of
from train_entry.data.tables.reader import read_rows
from train_entry.data.tables.rows import ColumnName, Request, Row, TableData
from train_entry.data.text import extension, read_lines
from train_entry.storage import Location

BLANK_DOCUMENT = "Its text is blank."


class CorpusData(TableData):
    """The keys that say where a file has its documents."""

    text: ColumnName = "text"
    """The column or field that holds the text, where the file is a table."""


def read_documents(file: Location, config: CorpusData) -> Iterator[str]:
    """Streams the file's documents, stripped, and leaves out blank ones."""
    return map(operator.itemgetter(1), numbered_documents(file, config))


def numbered_documents(file: Location, config: CorpusData) -> Iterator[tuple[int, str]]:
    """Streams the same documents, each after its line."""
    kind = detect_format(file, config.encoding)
    if kind == "text" and not is_named_a_table(file, config):
        yield from filter(operator.itemgetter(1), enumerate(map(str.strip, read_lines(file, config.encoding)), start=1))
        return
    for row in read_rows(file, kind, Request(config, [config.text])):
        is_null = kind in ("parquet", "arrow") and row[config.text] is None  # this is how they hold an empty cell
        if not is_null and (document := text_of(row, config.text)):
            yield row.line, document
        else:
            leave_out(row.file, row.line, BLANK_DOCUMENT)


def read_text_rows(file: Location, config: CorpusData) -> Iterator[tuple[Row, str]]:
    """Streams each row or line with its text, blank ones too, so that predictions line up with the file."""
    kind = detect_format(file, config.encoding)
    if kind == "text" and not is_named_a_table(file, config):
        lines = enumerate(read_lines(file, config.encoding), start=1)
        yield from ((Row(str(file), number, {"text": line}, {}), line.strip()) for number, line in lines)
        return
    for row in read_rows(file, kind, Request(config, [config.text], every_row=True)):
        row.is_labelled = False
        yield row, text_of(row, config.text)


def is_named_a_table(file: Location, config: TableData) -> bool:
    """Tells whether a text file is a table. Prose is full of commas, so only its name or `data.separator` says so."""
    return extension(file) in ("csv", "tsv") or (config.separator is not None and extension(file) != "txt")
