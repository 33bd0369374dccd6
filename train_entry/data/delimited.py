"""Reads CSV and TSV files, detecting the separator, the header's line and the quoting."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from train_entry.console import log
from train_entry.data.rows import Row, find_columns, folded
from train_entry.data.text import MAX_ROW_CHARACTERS
from train_entry.errors import InputError

HEADER_WITHIN = 50
"""How many lines with text are searched for the header."""

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"

csv.field_size_limit(max(MAX_ROW_CHARACTERS, csv.field_size_limit()))


@dataclass(frozen=True)
class _Header:
    line: int
    separator: str
    names: list[str]
    padded: bool
    """Whether a space follows each separator."""


def read_delimited(
    file: str, lines: list[str], wanted: Sequence[str], separator: str | None, quoting: bool | None, every_row: bool
) -> list[Row]:
    """Reads the rows under the header. With `every_row`, none is left out for being empty or looking like a heading."""
    header = _find_header(file, lines, wanted, separator)
    lines = lines[: max(number for number, line in enumerate(lines, start=1) if line)]
    names = find_columns(wanted, header.names, f"{file}:{header.line}")
    if any(line.strip() for line in lines[: header.line - 1]):
        log.warning("%s: line %d is taken for the header, and what is above it for a title.", file, header.line)

    def parse(quotes: bool) -> list[Row]:
        return list(_rows(file, header, names, _records(file, lines, header, quotes), every_row))

    if quoting is not None or header.separator not in ("\t", _ONE_COLUMN):
        rows = parse(quoting is not False)
        if spanning := [row.line for row in rows if any("\n" in cell for cell in row.cells.values())]:
            log.info(
                "%s: %d rows have a quoted cell that spans lines; the first is line %d.",
                file,
                len(spanning),
                spanning[0],
            )
        return rows
    return _detect_quoting(file, header, parse)


def _detect_quoting(file: str, header: _Header, parse: Callable[..., list[Row]]) -> list[Row]:
    """Parses the rows with and without quoting, and returns the reading that fits the file.

    Spreadsheets quote the cells of a TSV file, while most research data leaves quotation marks as they are.
    """
    try:
        as_plain_text = parse(quotes=False)
    except InputError:
        return parse(quotes=True)
    cells = [cell.strip() for row in as_plain_text for cell in row.cells.values() if '"' in cell]
    try:
        as_quoted = parse(quotes=True) if cells else as_plain_text
    except InputError:
        return as_plain_text
    if len(as_quoted) == len(as_plain_text):
        return as_quoted if all(cell.startswith('"') for cell in cells) else as_plain_text
    if header.separator == _ONE_COLUMN and any(cell.startswith('"') and cell.endswith('"') for cell in cells):
        return as_quoted
    kept = {row.line for row in as_quoted}
    line = next(row.line for row in as_plain_text if row.line not in kept)
    raise InputError(
        f"{file}:{line}: this line is a row of its own, or part of a quoted cell that starts above. "
        "Set data.quoting: false if quotation marks are plain text here, or true if they enclose cells."
    )


def _find_header(file: str, lines: list[str], wanted: Sequence[str], separator: str | None) -> _Header:
    """Returns the header: the first line with the most of the wanted columns, under the separator that fits best."""
    sought = set(map(folded, wanted))
    candidates = []
    filled = [(number, line) for number, line in enumerate(lines[:1000], start=1) if line.strip()][:HEADER_WITHIN]
    first = filled[0][0] if filled else 0
    for number, line in filled:
        for mark in separator or _SEPARATORS:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            names = [cell.strip() for cell in cells]
            while names and not names[-1]:
                names.pop()
            found = len(sought & set(map(folded, names)))
            padded = len(names) > 1 and line.count(f"{mark} ") >= len(names) - 1
            header = _Header(number, mark if len(cells) > 1 else separator or _ONE_COLUMN, names, padded)
            # A lone name may be a title, unless it is all that is wanted and comes first.
            plausible = len(names) > 1 or (found == len(sought) and number == first)
            candidates.append(((found, plausible, -number, len(names)), header))
    if not candidates:
        raise InputError(f"{file} is empty.")
    return max(candidates, key=lambda candidate: candidate[0])[1]


def _records(file: str, lines: list[str], header: _Header, quotes: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields the cells of each record after the header, with the line where it starts."""
    reader = csv.reader(
        (line + "\n" for line in lines[header.line :]),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
        skipinitialspace=header.padded,
        strict=True,
    )
    start = header.line + 1
    try:
        for cells in reader:
            yield start, cells
            start = header.line + reader.line_num + 1
    except csv.Error as error:
        if "field limit" in str(error):
            raise InputError(
                f"{file}:{start}: the row is over the limit of {MAX_ROW_CHARACTERS:,} characters."
            ) from None
        raise InputError(
            f"{file}:{start}: a quoted cell is not closed, or has text after its closing mark. Double the quotation "
            "marks inside it, or set data.quoting: false if they are plain text in this file."
        ) from None


def _rows(
    file: str, header: _Header, names: dict[str, str], records: Iterator[tuple[int, list[str]]], every_row: bool
) -> Iterator[Row]:
    columns = _distinct(header.names)
    width = len(columns)
    short: list[int] = []
    for line, cells in records:
        if not any(cell.strip() for cell in cells):
            # A blank line is an empty cell in a file of one column. Among wider rows it is no row.
            if every_row and (width == 1 or len(cells) > 1):
                yield Row(file, line, dict.fromkeys(columns, ""), names)
            continue
        if len(cells) < width and all(name in columns[: len(cells)] for name in names.values()):
            cells += [""] * (width - len(cells))  # some writers leave out empty cells at the end
            short.append(line)
        if len(cells) < width or any(cell.strip() for cell in cells[width:]):
            mark = "a tab" if header.separator == "\t" else repr(header.separator)
            raise InputError(
                f"{file}:{line}: the row has {len(cells)} cells, and the header on line {header.line} has {width}. "
                f"Put quotation marks around a cell that holds {mark}, or set data.separator."
            )
        starts_like_header = width > 1 and cells[0].strip() == header.names[0]
        if starts_like_header and [cell.strip() for cell in cells[:width]] == header.names:
            log.warning(
                "%s:%d repeats the header, and is %s.", file, line, "kept as a row" if every_row else "left out"
            )
            if not every_row:
                continue
        is_rule = line == header.line + 1 and all(re.fullmatch(r"\s*(:?-{3,}:?)?\s*", cell) for cell in cells)
        # Only a Markdown table surely has a rule under its header.
        if not is_rule or (every_row and header.separator != "|"):
            yield Row(file, line, dict(zip(columns, cells, strict=False)), names)
    if short:
        log.warning(
            "%s:%d: %d rows lack the last cells. Check that no separator in a text hides that in others.",
            file,
            short[0],
            len(short),
        )


def _distinct(names: list[str]) -> list[str]:
    """Returns the headings with a number added to each empty or repeated one, so that no cell is lost."""
    seen: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        seen[name if name and name not in seen else f"{name or 'column'}_{position}"] = None
    return list(seen)
