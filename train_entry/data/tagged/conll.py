"""Reads sentences from CoNLL columns. The first lines show the separator, and the columns of the words and tags."""

import itertools
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from train_entry.data.reading import inform, refuse_or_warn, warn
from train_entry.data.tagged.plain_texts import read_lines_as_texts
from train_entry.data.tagged.sentences import (
    TAG_HEADINGS,
    WORD_HEADINGS,
    Sentence,
    TaggedData,
    check_column,
    check_length,
    missing_tag,
    sentence_at,
)
from train_entry.data.text import read_line_batches
from train_entry.errors import InputError, listed, quoted
from train_entry.storage import Location

_DOCUMENT_START = "-DOCSTART-"

_COMMENT = re.compile(r"# +(new(doc|par)\b|[\w.:-]+( id)? *= *\S)")
_SPACES = re.compile("[ \t]+")
_SPAN_TAG = re.compile(r"O|[BIESLUM]-\S+")
_ANY_TAG = re.compile(r"O|[BIESLUM]-\S+|[A-Z][A-Z\d$_+|:-]*|\d{1,2}")
_CHUNK_TAG = re.compile(r"O|[BIES]-(NP|VP|PP|ADJP|ADVP|SBAR|PRT|CONJP|INTJ|LST|UCP|NC|VC|PC)")
_PLACEHOLDERS = {"-", "_", "--", ""}

_Rows = list[list[str]]
"""The cells of each word of a sentence."""


@dataclass(frozen=True)
class _Layout:
    """How the lines of a file are divided into cells."""

    tabbed: bool
    width: int

    @classmethod
    def of(cls, opening: list[str]) -> "_Layout":
        """Returns the layout that most of these lines have."""
        filled = list(filter(str.strip, opening))
        rows = [line for line in filled if not line.startswith(("#", _DOCUMENT_START))]
        uncommented = [line for line in filled if "\t" in line or not _COMMENT.match(line)]
        mostly_has_tabs = 2 * sum("\t" in line for line in filled) > len(filled)
        has_tabs_among_comments = 2 * sum("\t" in line.strip() for line in uncommented) > len(uncommented)
        tabbed = mostly_has_tabs or has_tabs_among_comments
        widths = Counter(map(len, map(cls(tabbed, 0).cells, rows or uncommented)))
        if not rows and not tabbed:
            return cls(tabbed, min(widths, default=1))
        return cls(tabbed, max(widths, key=lambda width: (widths[width], width), default=1))

    def cells(self, line: str) -> list[str]:
        """Returns a line's cells. Only ASCII spaces separate them: a word may hold, or be, any other kind."""
        return line.rstrip(" \t").split("\t") if self.tabbed and "\t" in line else _SPACES.split(line.strip(" \t"))

    def is_blank(self, line: str) -> bool:
        """Returns whether a line ends a sentence. Among bare words, an ideographic space, say, is a word."""
        return not line.strip(" \t" if self.width == 1 else None)

    def is_comment(self, line: str, cells: list[str]) -> bool:
        """Returns whether a line before a sentence is a comment. A word may start with #, too."""
        if not line.startswith("#") or cells == ["#"]:
            return False
        return len(cells) != self.width or ("\t" not in line if self.tabbed else bool(_COMMENT.match(line)))


def read_columns(file: Location, opening: list[str], config: TaggedData, labelled: bool) -> Iterator[Sentence]:
    """Streams a text file's sentences. `opening` holds its first lines."""
    name, layout = str(file), _Layout.of(opening)
    if not labelled and _is_prose(name, opening, layout, config):
        yield from read_lines_as_texts(file, config)
        return
    word_at, tag_at = _choose_columns(name, opening, layout, config, labelled)
    width = layout.width
    separator, other_separator = "\t " if layout.tabbed else " \t"
    words: list[str] = []
    tags: list[str] = []
    number = start = headers = 0
    for batch in read_line_batches(file, config.encoding):
        for line in batch:
            number += 1
            cells = line.split(separator)
            # Nearly every line is a plain word inside a sentence, and needs none of the checks below.
            if (
                words
                and len(cells) == width
                and other_separator not in line
                and "" not in cells
                and cells[0] != _DOCUMENT_START
                and (tag := cells[tag_at].strip())
            ):
                words.append(cells[word_at])
                tags.append(tag)
                continue
            if layout.is_blank(line) or (cells := layout.cells(line))[0] == _DOCUMENT_START:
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
            if not start and _is_header(cells):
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


def _is_header(cells: list[str]) -> bool:
    """Returns whether a row names a column of words and one of tags."""
    names = {cell.lower() for cell in cells}
    return not (names.isdisjoint(WORD_HEADINGS) or names.isdisjoint(TAG_HEADINGS))


def _is_prose(file: str, opening: list[str], layout: _Layout, config: TaggedData) -> bool:
    """Returns whether each line of a file without tags is a whole sentence. Raises `InputError` if that is unclear."""
    blocks = _sample(opening, layout, ragged=True)
    rows = list(itertools.chain.from_iterable(blocks))
    if layout.tabbed or all(len(row) == 1 for row in rows):
        return False
    regular = [row for row in rows if len(row) == layout.width]
    if len(regular) >= 0.7 * len(rows):
        if layout.width == 1:
            return False
        ends_with_tag = sum(bool(_ANY_TAG.fullmatch(row[-1])) for row in regular) >= 0.6 * len(regular)
        if ends_with_tag or any(_has_spans(column) for column in zip(*regular, strict=True)):
            return False
    if len(regular) < 0.9 * len(rows) or len(blocks) == len(rows):
        return True
    if config.token_column is not None or (len(blocks) > 1 and (layout.width == 2 or len(rows) >= 10)):
        return False
    line = next(number for number, line in enumerate(opening, start=1) if line.strip())
    raise InputError(
        f"{file}:{line}: these lines may be sentences or columns. Put a blank line after each sentence; "
        "or, if they are columns, set data.token_column."
    )


def _choose_columns(
    file: str, opening: list[str], layout: _Layout, config: TaggedData, labelled: bool
) -> tuple[int, int]:
    """Returns the columns of the words and the tags. Unless `labelled`, both are that of the words."""
    blocks, width = _sample(opening, layout), layout.width
    # An unlabelled file may be just the words, wherever the labelled ones have them.
    if not any(map(str.strip, opening)) or (width == 1 and not (labelled and blocks)):
        return 0, 0
    columns = list(zip(*itertools.chain.from_iterable(blocks), strict=True)) or [()] * width
    spans = [at for at, column in enumerate(columns) if _has_spans(column)]
    first = next((number for number, line in enumerate(opening, start=1) if line.strip() and line[0] != "#"), 1)
    place = f"{file}:{first}"
    tags_lead = spans == [0] and width > 1 and not all(map(_ANY_TAG.fullmatch, columns[-1]))
    if config.token_column is not None:
        word_at = check_column(place, "token_column", config.token_column, width)
    elif tags_lead or (width == 2 and config.tag_column in (0, -2)) or (width > 1 + labelled and _counts_up(blocks)):
        word_at = 1
        inform(f"{file}: column 0 holds no words, so they are read from column 1. If wrong, set data.token_column.")
    else:
        word_at = 0
    if not labelled:
        return word_at, word_at
    if config.tag_column is not None:
        tag_at = check_column(place, "tag_column", config.tag_column, width)
    elif tags_lead and word_at == 1 and (width == 2 or config.token_column is None):
        tag_at = 0
    else:
        tag_at = width - 1
        _check_last_column(place, blocks, columns, [at for at in spans if at not in (word_at, tag_at)], word_at)
    if word_at == tag_at:
        raise InputError(
            f"{place}: the row has no tag apart from its word. Separate the columns by tabs or spaces, and see "
            "data.token_column and data.tag_column. For a table with one word a row, set data.sentence."
        )
    words, tags = set(columns[word_at]), set(columns[tag_at])
    if config.token_column is None and len(tags) > len(words) > 1 and all(map(_ANY_TAG.match, words - {".", ","})):
        refuse_or_warn(
            f"{place}: the words look like tags ({listed(map(quoted, sorted(words)), 4)}). "
            "Say which column is which in data.token_column and data.tag_column."
        )
    elif config.token_column is None and width > 2 and words and all(map(str.isdecimal, words)):
        others = (column for at, column in enumerate(columns) if at not in (word_at, tag_at))
        if any(cell.isalpha() for column in others for cell in column):
            refuse_or_warn(f"{place}: the words are all numbers. Name the column that has them in data.token_column.")
    return word_at, tag_at


def _check_last_column(
    place: str, blocks: list[_Rows], columns: Sequence[Sequence[str]], other_spans: list[int], word_at: int
) -> None:
    """Refuses to read the tags from the last column, if an earlier column is more likely to have them."""
    last = columns[-1]
    shown = listed(map(quoted, dict.fromkeys(last)), 4)
    has_spans = all(map(_SPAN_TAG.fullmatch, last))
    if has_spans and not _has_chunks(last):  # CoNLL-2003 has chunks, and then its entities
        other_spans = [at for at in other_spans if not _has_chunks(columns[at])]
    other_spans = [at for at in other_spans if columns[at] != last]
    if not other_spans:
        pairs = [(word.casefold(), cell.casefold()) for word, cell in zip(columns[word_at], last, strict=True)]
        repeats = {word for word, cell in pairs if word == cell and word.isalpha()}
        if len(columns) > 2 and word_at != len(columns) - 1 and 3 * len(repeats) > len(set(pairs)):
            refuse_or_warn(f"{place}: the last column repeats the words, as lemmas do ({shown}). Set data.tag_column.")
        return
    other = columns[other_spans[0]]
    advice = f"Column {other_spans[0]} has tags such as {quoted(next(tag for tag in other if tag != 'O'))}."
    # An annotator's or a source's name stays the same through a sentence.
    is_constant = all(len({row[-1] for row in rows} - _PLACEHOLDERS) <= 1 for rows in blocks)
    is_no_tag = is_constant or 2 * sum(cell in _PLACEHOLDERS for cell in last) > len(last)
    if not has_spans and len(last) > len(blocks) and is_no_tag:
        raise InputError(
            f"{place}: the last column holds {shown}, which do not look like tags. {advice} "
            "Set data.tag_column to the one that is meant."
        )
    if word_at != len(columns) - 1:
        refuse_or_warn(
            f"{place}: two columns hold tags. {advice} The last, column {len(columns) - 1}, has {shown}. "
            "Choose one in data.tag_column."
        )


def _sample(opening: list[str], layout: _Layout, ragged: bool = False) -> list[_Rows]:
    """Returns the sentences among the first lines. Unless `ragged`, rows of an unusual width are left out."""
    blocks: list[_Rows] = [[]]
    for line in opening:
        cells = [cell.strip() for cell in layout.cells(line)]
        if layout.is_blank(line) or cells[0] == _DOCUMENT_START:
            blocks.append([])
        elif not blocks[-1] and (layout.is_comment(line, cells) or (len(cells) == layout.width and _is_header(cells))):
            continue
        elif ragged or len(cells) == layout.width:
            blocks[-1].append(cells)
    return list(filter(None, blocks))


def _has_spans(column: Sequence[str]) -> bool:
    """Returns whether a column holds BIO tags or their like, of which at least one marks a span."""
    values = set(column)
    return bool(values - {"O"}) and all(map(_SPAN_TAG.fullmatch, values))


def _has_chunks(column: Sequence[str]) -> bool:
    """Returns whether a column marks phrases, such as noun phrases."""
    return _has_spans(column) and all(map(_CHUNK_TAG.fullmatch, set(column)))


def _counts_up(blocks: list[_Rows]) -> bool:
    """Returns whether the first column numbers the words of each sentence."""
    steps = [
        re.fullmatch(r"\d{1,9}", above[0]) is not None and row[0] == str(int(above[0]) + 1)
        for rows in blocks
        for above, row in itertools.pairwise(rows)
    ]
    return bool(steps) and sum(steps) >= 0.8 * len(steps)
