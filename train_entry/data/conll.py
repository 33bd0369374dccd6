"""Reads tagged sentences from CoNLL columns, CoNLL-U or JSON Lines."""

import itertools
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from train_entry.config.loop import FileData
from train_entry.console import log
from train_entry.data.cells import as_label
from train_entry.data.files import data_files
from train_entry.data.json_lines import read_json_lines
from train_entry.data.rows import Row
from train_entry.data.tables import is_json_lines, with_split
from train_entry.data.text import extension, read_lines
from train_entry.errors import InputError, quoted
from train_entry.storage import Location

Line = tuple[int, list[str]]
"""A line's number and its cells."""

# The default columns of the word and of its tag.
_PLAIN_COLUMNS = (0, -1)
_CONLLU_COLUMNS = (1, 3)

_CONLLU_WORD = re.compile(r"\d+([-.]\d+)?\t([^\t]*\t){8}[^\t]*\t*")
_COMMENT = re.compile(r"# +(new(doc|par)\b|[\w.:-]+( id)? *= *\S)")
_WORD_HEADINGS = {"token", "tokens", "word", "words", "form"}
_TAG_HEADINGS = {"tag", "tags", "label", "labels", "ner", "ner_tags", "pos", "upos"}


class TaggedData(FileData):
    """The keys that say where a file has its words and tags."""

    token_column: int | None = None
    """The column of the words, counted from 0. The default is the first, or FORM in CoNLL-U."""
    tag_column: int | None = None
    """The column of the tags. The default is the last, or UPOS in CoNLL-U."""
    tokens: str = "tokens"
    """The field of the words, in JSON Lines."""
    tags: str = "tags"


@dataclass(frozen=True, slots=True)
class Sentence:
    """A sentence's words, with one tag for each if it is labelled. `row` gives its place in the file."""

    row: Row
    words: list[str]
    tags: list[str] | None


def read_sentences(path: Location, config: TaggedData, labelled: bool) -> list[Sentence]:
    """Returns the sentences of every file that `path` names, in order. Each file's format is detected."""
    split_column = config.split_column_for(path, labelled)
    sentences: list[Sentence] = []
    for file in data_files(path):
        lines = list(read_lines(file, config.encoding))
        if is_json_lines(file, next(filter(str.strip, lines), "")):
            sentences += _from_json(str(file), lines, config, labelled, split_column)
        elif extension(file) == "conllu" or any(map(_CONLLU_WORD.fullmatch, lines[:200])):
            sentences += _sentences(str(file), _conllu_blocks(str(file), lines), config, labelled, _CONLLU_COLUMNS)
        else:
            if not labelled and config.token_column is None:
                _check_is_not_prose(file, lines)
            sentences += _sentences(str(file), _column_blocks(str(file), lines), config, labelled, _PLAIN_COLUMNS)
    if not sentences:
        raise InputError(f"{path} has no sentences.")
    return sentences


def _check_is_not_prose(file: Location, lines: list[str]) -> None:
    blocks = list(_blocks(lines))
    if len(blocks) == 1 and all("\t" not in line and " " in line.strip() for _, line in blocks[0]):
        raise InputError(
            f"{file}:{blocks[0][0][0]}: these lines may be sentences or columns. Write one word a line, with a blank "
            "line after each sentence; or, if they are columns, set data.token_column."
        )


def _from_json(
    file: str, lines: list[str], config: TaggedData, labelled: bool, split: str | None
) -> Iterator[Sentence]:
    wanted = [config.tokens, config.tags] if labelled else [config.tokens]
    if split:
        wanted.append(split)
    for row in read_json_lines(file, lines, wanted):
        row = with_split(row, split, [config.tags]) if split else row
        words = row[config.tokens]
        if not isinstance(words, list) or (labelled and not words) or not all(isinstance(word, str) for word in words):
            raise row.error(f"{config.tokens} must be a list of one or more strings, not {quoted(words)}.")
        if not (labelled and row.is_labelled):
            yield Sentence(row, words, None)
            continue
        tags = [as_label(tag) or "" for tag in row[config.tags]] if isinstance(row[config.tags], list) else [""]
        if not all(tags):
            raise row.error(f"{config.tags} must be a list of strings or integers, not {quoted(row[config.tags])}.")
        if len(tags) != len(words):
            raise row.error(
                f"there are {len(words)} {config.tokens} and {len(tags)} {config.tags}. Give each word one tag."
            )
        yield Sentence(row, words, tags)


def _blocks(lines: list[str], spaces: str | None = None) -> Iterator[list[tuple[int, str]]]:
    """Yields the runs of lines that hold more than `spaces`, which by default are all kinds of space."""
    for has_text, block in itertools.groupby(enumerate(lines, start=1), key=lambda pair: bool(pair[1].strip(spaces))):
        if has_text:
            yield list(block)


def _conllu_blocks(file: str, lines: list[str]) -> Iterator[list[Line]]:
    """Yields the word lines of each sentence of a CoNLL-U file. A block may be empty."""
    for block in _blocks(lines):
        words: list[Line] = []
        for number, line in block:
            if line.lstrip().startswith(("#", '"#')):
                continue
            cells = line.strip().split("\t") if "\t" in line else line.split()
            if len(cells) != 10 or not re.fullmatch(r"\d{1,9}([-.]\d+)?", cells[0].strip()):
                raise InputError(
                    f"{file}:{number}: a CoNLL-U row has a word number and 9 more columns: {quoted(line)}."
                )
            if not cells[0].strip().isdecimal():  # a range of words, or an empty node
                continue
            if int(cells[0]) == 1 and words:  # the blank line is missing
                yield words
                words = []
            if int(cells[0]) != len(words) + 1:
                raise InputError(
                    f"{file}:{number}: expected word {len(words) + 1} of a sentence, found word {cells[0]}."
                )
            words.append((number, cells))
        yield words


def _column_blocks(file: str, lines: list[str]) -> Iterator[list[Line]]:
    """Yields the word lines of each sentence of a file of plain columns. A block may be empty.

    A word may start with #, so such a line is a comment only where it does not look like the other rows.
    """
    filled = [line for line in lines if line.strip()]
    tabbed = 2 * sum("\t" in line.strip(" ") for line in filled) > len(filled)

    def cells_of(line: str) -> list[str]:
        # Only ASCII spaces separate columns: a word may hold, or be, any other kind.
        return line.rstrip(" \t").split("\t") if tabbed and "\t" in line else re.split("[ \t]+", line.strip(" \t"))

    widths = Counter(len(cells_of(line)) for line in filled if not line.startswith(("#", "-DOCSTART-")))
    width = max(widths, key=lambda count: (widths[count], count), default=1)
    at_start = True
    # In a file of bare words, a line may be a word that is itself a space, such as an ideographic one.
    for block in _blocks(lines, " \t" if width == 1 else None):
        words: list[Line] = []
        for number, line in block:
            cells = cells_of(line)
            unlike_a_row = len(cells) != width or ("\t" not in line if tabbed else _COMMENT.match(line))
            is_comment = line.startswith("#") and not words and unlike_a_row and cells != ["#"]
            if cells[0] == "-DOCSTART-" or is_comment:
                yield words
                words = []
            elif len(cells) != width:
                raise InputError(
                    f"{file}:{number}: this row has {len(cells)} columns, and most have {width}: {quoted(line)}. "
                    "Write one word a line, with a blank line after each sentence."
                )
            elif at_start and _is_header(cells):
                log.warning("%s:%d is taken for a header, and is left out.", file, number)
            else:
                words.append((number, cells))
                at_start = False
        yield words


def _is_header(cells: list[str]) -> bool:
    names = {cell.lower() for cell in cells}
    return bool(names & _WORD_HEADINGS and names & _TAG_HEADINGS)


def _sentences(
    file: str, blocks: Iterable[list[Line]], config: TaggedData, labelled: bool, defaults: tuple[int, int]
) -> Iterator[Sentence]:
    word_at = defaults[0] if config.token_column is None else config.token_column
    tag_at = defaults[1] if config.tag_column is None else config.tag_column
    for block in filter(None, blocks):
        width = len(block[0][1])
        place = f"{file}:{block[0][0]}"
        # An unlabelled file may be just the words, wherever the labelled ones have them.
        column = word_at if labelled or width > 1 else 0
        needed = {"token_column": column, "tag_column": tag_at} if labelled else {"token_column": column}
        for key, at in needed.items():
            if not -width <= at < width:
                raise InputError(f"{place}: there is no column {at} (data.{key}); the row has {width}, counted from 0.")
        if labelled and word_at % width == tag_at % width:
            raise InputError(
                f"{place}: the row has no tag apart from its word. Separate the columns by tabs or spaces."
            )
        words = [cells[column].strip(" ") or cells[column] for _, cells in block]
        tags = [cells[tag_at].strip() for _, cells in block] if labelled else None
        for (number, _), tag in zip(block, tags or [], strict=False):
            if not tag or (tag == "_" and defaults == _CONLLU_COLUMNS and tag_at in (3, 4)):
                raise InputError(f"{file}:{number}: the word has no tag. Give it one, or set data.tag_column.")
        yield Sentence(Row(file, block[0][0], {"tokens": words}, {}), words, tags)
