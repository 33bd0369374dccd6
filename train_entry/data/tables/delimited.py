"""Reads CSV and TSV files, detecting the separator, the header's line and the quoting."""

import contextlib
import csv
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass

from train_entry.data.reading import inform, leave_out, refuse_or_warn
from train_entry.data.tables.headers import (
    HEADER_WITHIN,
    REPEATS_HEADER,
    Header,
    header_names,
    numbered,
    warn_of_repeats,
)
from train_entry.data.tables.rows import Request, Row, TableLayout, Tally
from train_entry.data.text import MAX_ROW_CHARACTERS, read_line_batches, row_too_long
from train_entry.errors import InputError
from train_entry.storage import Location

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")

csv.field_size_limit(max(MAX_ROW_CHARACTERS, csv.field_size_limit()))


@dataclass(frozen=True)
class _TextHeader(Header):
    """The header of a text table, and how its lines are divided."""

    separator: str
    padded: bool = False
    """Whether a space follows each separator."""
    unnamed: int = 0
    """How many columns without a heading follow the named ones."""


def read_delimited(file: Location, opening: list[str], request: Request) -> Iterator[Row]:
    """Streams the rows under the header. `opening` holds the file's first lines."""

    def rank(header: _TextHeader) -> tuple[int, ...]:
        key = header.rank(request.columns)
        # Where no name is found the line is probably a row, in which commas are more often text than tabs are.
        return *key, key[0] == 0 and header.separator == "\t", len(header.names)

    header = max(possible_headers(opening, request.layout), key=rank, default=None)
    if header is None:
        raise InputError(f"{file} is empty.")
    table = _Table(file, request, header)
    if request.layout.quoting is None and header.separator in ("\t", _ONE_COLUMN):
        return table.rows(table.detect_quoting())
    return table.rows(request.layout.quoting is not False)


def possible_headers(opening: list[str], layout: TableLayout) -> Iterator[_TextHeader]:
    """Yields each of the first lines with text as a header, once for each separator that it may have."""
    filled = [(number, line) for number, line in enumerate(opening, start=1) if line.strip()]
    if filled and not layout.header:
        yield _numbered_header([line + "\n" for _, line in filled], layout)
        return
    for number, line in filled[:HEADER_WITHIN]:
        has_title = number != filled[0][0]
        for mark in layout.separator or _SEPARATORS:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            names = header_names(cells)
            padded = len(names) > 1 and line.count(f"{mark} ") >= len(names) - 1
            separator = mark if len(cells) > 1 else layout.separator or _ONE_COLUMN
            yield _TextHeader(number, names, has_title, separator, padded, len(cells) - len(names))


def _numbered_header(lines: list[str], layout: TableLayout) -> _TextHeader:
    """Returns numbers for names, with the separator that divides the most lines into one count of cells."""
    separator, best_width = layout.separator or _ONE_COLUMN, 1
    best_share = 0.0 if layout.separator else 0.5
    for mark in layout.separator or "\t;|,":  # a tie goes to the mark that is rarer in text
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            if quoting == csv.QUOTE_NONE and mark != "\t" and layout.quoting is not False:
                continue
            widths: Counter[int] = Counter()
            with contextlib.suppress(csv.Error):
                widths.update(map(len, csv.reader(lines, delimiter=mark, quoting=quoting)))
            for width, count in widths.most_common(1):
                if width > 1 and count / widths.total() > best_share:
                    separator, best_width, best_share = mark, width, count / widths.total()
    return _TextHeader(0, numbered(best_width), has_title=False, separator=separator)


class _Table:
    """A text table whose header is known."""

    def __init__(self, file: Location, request: Request, header: _TextHeader) -> None:
        self.file, self.request, self.header = file, request, header
        self.columns, self.names = header.distinct_names(), header.wanted_columns(str(file), request)
        self.ends_with_text = any(self.names[column] == self.columns[-1] for column in request.inputs)
        self.fewest_cells = 1 + max((self.columns.index(name) for name in self.names.values()), default=0)
        self.short, self.spilled, self.repeats, self.spanning = Tally(), Tally(), Tally(), Tally()

    def rows(self, quotes: bool) -> Iterator[Row]:
        """Streams the rows, and then reports what was odd about them. With `quotes`, quotation marks enclose cells."""
        file, header, columns, names = str(self.file), self.header, self.columns, self.names
        width, first_name, above = len(columns), header.names[0], header.line
        line = above + 1

        def batches() -> Iterator[list[str]]:
            # The csv module limits a cell, but not a record of many cells that span lines.
            record_line, size = 0, 0
            for batch in read_line_batches(self.file, self.request.layout.encoding):
                record_line = line
                yield batch
                size = size + sum(map(len, batch)) + len(batch) if line == record_line else 0
                if size > MAX_ROW_CHARACTERS:
                    raise row_too_long(file, line)

        lines = itertools.islice(itertools.chain.from_iterable(batches()), above, None)
        reader = csv.reader(
            map(operator.add, lines, itertools.repeat("\n")),
            delimiter=header.separator,
            quoting=csv.QUOTE_MINIMAL if quotes else csv.QUOTE_NONE,
            skipinitialspace=header.padded,
            strict=True,
        )
        keeps_blank_lines = self.request.every_row and width == 1
        blank_lines = 0
        try:
            for cells in reader:
                if not cells:
                    blank_lines += keeps_blank_lines
                else:
                    # A blank line is an empty cell in a file of one column, unless no row follows.
                    while blank_lines:
                        yield Row(file, line - blank_lines, {columns[0]: ""}, names)
                        blank_lines -= 1
                    first = cells[0].strip()
                    is_ordinary = len(cells) == width and first and first != first_name and line != above + 1
                    if is_ordinary or self._fit_to_header(file, line, cells):
                        yield Row(file, line, dict(zip(columns, cells)), names)  # noqa: B905 (a keyword slows zip)
                line += 1
                if line != above + reader.line_num + 1:
                    self.spanning.add(file, line - 1)
                    line = above + reader.line_num + 1
        except csv.Error as error:
            if "field limit" in str(error):
                raise row_too_long(file, line) from None
            raise InputError(
                f"{file}:{line}: a quoted cell is not closed, or has text after its closing mark. Double the quotation "
                "marks inside it, or set data.quoting: false if they are plain text in this file."
            ) from None
        self._report()

    def detect_quoting(self) -> bool:
        """Returns whether quotation marks enclose cells. It reads up to the first line that only one answer fits.

        Spreadsheets quote the cells of a TSV file, while most research data leaves quotation marks as they are. If
        both readings fit every line, a stray mark, which no spreadsheet writes, shows that the marks are plain text.
        """
        separator = self.header.separator
        opening_mark = f'{separator}"'
        inside = f'[^"{separator}]*+'
        cell = f'(?:"{inside}(?:""{inside})*+"|{inside})'
        simply_quoted_line = re.compile(f"{cell}(?:{separator}{cell})*+")
        stray_mark = re.compile(f'(?:^|{separator})\\s*+[^"{separator}]++"')
        batches = read_line_batches(self.file, self.request.layout.encoding, quiet=True)
        lines = itertools.islice(enumerate(itertools.chain.from_iterable(batches), start=1), self.header.line, None)
        has_enclosed_cell, has_stray_mark, unclear_line = False, False, 0
        for number, line in lines:
            if '"' not in line:
                continue
            # These two quick tests spare most lines the parser.
            if line[0] != '"' and opening_mark not in line and not self.header.padded:
                has_stray_mark = True
                continue
            if simply_quoted_line.fullmatch(line):
                has_enclosed_cell = True
                continue
            cells, record = self._quoted_record(line, lines)
            if cells is None or not self._fits(cells):
                return not self._fits(line.split(separator))  # if neither reading fits, the quoted one reports it
            if not all(self._fits(each.split(separator)) for each in record):
                return True
            has_stray_mark = has_stray_mark or bool(stray_mark.search(line))
            if len(record) > 1:
                unclear_line = unclear_line or number + 1
        if not unclear_line:
            return not has_stray_mark
        if self.request.single_line:
            return False
        if separator == _ONE_COLUMN and has_enclosed_cell:
            return True
        raise InputError(
            f"{self.file}:{unclear_line}: this line is a row of its own, or part of a quoted cell that starts above. "
            "Set data.quoting: false if quotation marks are plain text here, or true if they enclose cells."
        )

    def _quoted_record(self, line: str, following: Iterator[tuple[int, str]]) -> tuple[list[str] | None, list[str]]:
        """Returns the cells of the record that starts with `line`, or None if it is badly quoted, and its lines."""
        record = [line]

        def lines() -> Iterator[str]:
            yield line
            size = 0
            for _, each in following:
                record.append(each)
                if (size := size + len(each) + 1) > MAX_ROW_CHARACTERS:
                    return
                yield each

        reader = csv.reader(lines(), delimiter=self.header.separator, skipinitialspace=self.header.padded, strict=True)
        try:
            return next(reader), record
        except csv.Error:
            return None, record

    def _fits(self, cells: list[str]) -> bool:
        """Returns whether a record is blank, or has all wanted columns and nothing beyond the header's."""
        if len(cells) < self.fewest_cells:
            return not "".join(cells).strip() or self._is_end_of_fence(cells)
        return not "".join(cells[len(self.columns) + self.header.unnamed :]).strip()

    def _is_end_of_fence(self, cells: list[str]) -> bool:
        """Returns whether a record ends a Markdown code fence, whose start was taken for a title."""
        return self.header.line > 1 and cells == ["```"]

    def _fit_to_header(self, file: str, line: int, cells: list[str]) -> bool:
        """Fits an unusual record to the header, in place, and returns whether it is a row."""
        header, width, every_row = self.header, len(self.columns), self.request.every_row
        if not "".join(cells).strip():
            is_row = every_row and (width == 1 or len(cells) > 1)
            cells[:] = [""] * width
            leave_out(file, line, "Its cells are all empty.")
            return is_row
        if not self._fits(cells):
            mark = "a tab" if header.separator == "\t" else repr(header.separator)
            others = f"the header on line {header.line} has" if header.line else "most have"
            raise InputError(
                f"{file}:{line}: the row has {len(cells)} cells, and {others} {width}. "
                f"Put quotation marks around a cell that holds {mark}, or set data.separator."
            )
        if len(cells) < width:
            if self._is_end_of_fence(cells):
                return False
            cells += [""] * (width - len(cells))  # some writers leave out empty cells at the end
            self.short.add(file, line)
        elif len(cells) > width and "".join(cells[width:]).strip():
            self.spilled.add(file, line)
            if self.ends_with_text:
                while not cells[-1].strip():
                    cells.pop()
                cells[width - 1 :] = [header.separator.join(cells[width - 1 :])]
        if not header.line:
            return True
        if width > 1 and cells[0].strip() == header.names[0] and header_names(cells) == header.names:
            self.repeats.add(file, line)
            leave_out(file, line, REPEATS_HEADER)
            return every_row
        is_rule = line == header.line + 1 and all(map(_RULE.fullmatch, cells))
        # Only a Markdown table surely has a rule under its header.
        return not is_rule or (every_row and header.separator != "|")

    def _report(self) -> None:
        warn_of_repeats(self.repeats, self.request.every_row)
        self.short.warn("lack the last cells. Check that no separator in a text hides that in others.")
        if self.ends_with_text:
            self.spilled.warn(
                f"have cells in columns without a name, which are joined to {self.columns[-1]}. "
                "If they are no part of it, give them a heading."
            )
        elif self.spilled.count:  # a text may have pushed a piece of itself into the column of the labels
            refuse_or_warn(
                f"{self.file}:{self.spilled.line}: {self.spilled.count} rows have cells in columns without a name. "
                "If a text holds the separator, put quotation marks around it; else give them a heading."
            )
        if self.spanning.count:
            inform(
                f"{self.file}: {self.spanning.count} rows have a quoted cell that spans lines; "
                f"the first is line {self.spanning.line}."
            )
