"""Reads CSV and TSV files, detecting the separator, the header's line and the quoting."""

import contextlib
import csv
import itertools
import operator
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from train_entry.data.reading import inform, refuse_or_warn, warn
from train_entry.data.tables import headers
from train_entry.data.tables.rows import Request, Row, Tally
from train_entry.data.text import MAX_ROW_CHARACTERS, read_line_batches, row_too_long
from train_entry.errors import InputError
from train_entry.storage import Location

_SEPARATORS = ",\t;|"
_ONE_COLUMN = "\0"
_RULE = re.compile(r"\s*(:?-{3,}:?)?\s*")

csv.field_size_limit(max(MAX_ROW_CHARACTERS, csv.field_size_limit()))


@dataclass(frozen=True)
class Header:
    """The headings of a text table, and how its lines are divided."""

    line: int
    """The header's line, or 0 if the file has none."""
    separator: str
    names: list[str]
    padded: bool = False
    """Whether a space follows each separator."""
    unnamed: int = 0
    """How many columns without a heading follow the named ones."""


def read_delimited(file: Location, opening: list[str], request: Request) -> Iterator[Row]:
    """Streams the rows under the header. `opening` holds the file's first lines."""
    header = _find_header(file, opening, request)
    names = headers.wanted_columns(request, header.names, f"{file}:{header.line or 1}")
    if header.line and any(map(str.strip, opening[: header.line - 1])):
        headers.warn_of_title(file, header.line)
    table = _Table(file, request, header, names)
    if request.quoting is None and header.separator in ("\t", _ONE_COLUMN):
        return table.rows(table.detect_quoting())
    return table.rows(request.quoting is not False)


def possible_headers(opening: list[str], request: Request) -> Iterator[Header]:
    """Yields each of the first lines with text as a header, once for each separator that it may have."""
    if not request.header:
        if any(map(str.strip, opening)):
            yield _numbered_header(opening, request)
        return
    filled = [(number, line) for number, line in enumerate(opening, start=1) if line.strip()]
    for number, line in filled[: headers.HEADER_WITHIN]:
        for mark in request.separator or _SEPARATORS:
            cells = next(csv.reader([line], delimiter=mark, skipinitialspace=True))
            names = headers.header_names(cells)
            padded = len(names) > 1 and line.count(f"{mark} ") >= len(names) - 1
            separator = mark if len(cells) > 1 else request.separator or _ONE_COLUMN
            yield Header(number, separator, names, padded, len(cells) - len(names))


def _find_header(file: Location, opening: list[str], request: Request) -> Header:
    candidates = list(possible_headers(opening, request))
    if not candidates:
        raise InputError(f"{file} is empty.")

    def rank(header: Header) -> tuple[int, ...]:
        key = headers.header_rank(header.names, request.columns, header.line, candidates[0].line)
        # Where no name is found the line is probably a row, in which commas are more often text than tabs are.
        return *key, key[0] == 0 and header.separator == "\t", len(header.names)

    return max(candidates, key=rank)


def _numbered_header(opening: list[str], request: Request) -> Header:
    """Returns numbers for names, with the separator that divides the most lines into one count of cells."""
    lines = [line + "\n" for line in opening if line.strip()]
    best, best_share = Header(0, request.separator or _ONE_COLUMN, ["0"]), 0.0 if request.separator else 0.5
    for mark in request.separator or "\t;|,":  # a tie goes to the mark that is rarer in text
        for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_NONE):
            if quoting == csv.QUOTE_NONE and mark != "\t" and request.quoting is not False:
                continue
            widths: Counter[int] = Counter()
            with contextlib.suppress(csv.Error):
                widths.update(map(len, csv.reader(lines, delimiter=mark, quoting=quoting)))
            for width, count in widths.most_common(1):
                if width > 1 and count / widths.total() > best_share:
                    best, best_share = Header(0, mark, headers.numbered(width)), count / widths.total()
    return best


class _Table:
    """A text table whose header is known."""

    def __init__(self, file: Location, request: Request, header: Header, names: dict[str, str]) -> None:
        self.file, self.request, self.header, self.names = file, request, header, names
        self.columns = headers.distinct(header.names)
        self.ends_with_text = any(names[column] == self.columns[-1] for column in request.inputs)
        self.fewest_cells = 1 + max((self.columns.index(name) for name in names.values()), default=0)
        self.short, self.spilled, self.repeats, self.spanning = Tally(), Tally(), Tally(), Tally()

    def rows(self, quotes: bool) -> Iterator[Row]:
        """Streams the rows, and then reports what was odd about them. With `quotes`, quotation marks enclose cells."""
        file, header, columns, names = str(self.file), self.header, self.columns, self.names
        width, first_name, above = len(columns), header.names[0], header.line
        line = above + 1

        def batches() -> Iterator[list[str]]:
            # The csv module limits a cell, but not a record of many cells that span lines.
            record_line, size = 0, 0
            for batch in read_line_batches(self.file, self.request.encoding):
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
                    if is_ordinary or self._fit_to_header(line, cells):
                        yield Row(file, line, dict(zip(columns, cells)), names)  # noqa: B905 (a keyword slows zip)
                line += 1
                if line != above + reader.line_num + 1:
                    self.spanning.add(line - 1)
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
        batches = read_line_batches(self.file, self.request.encoding, quiet=True)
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

    def _fit_to_header(self, line: int, cells: list[str]) -> bool:
        """Fits an unusual record to the header, in place, and returns whether it is a row."""
        header, width, every_row = self.header, len(self.columns), self.request.every_row
        if not "".join(cells).strip():
            is_row = every_row and (width == 1 or len(cells) > 1)
            cells[:] = [""] * width
            return is_row
        if not self._fits(cells):
            raise self._wrong_width(line, cells)
        if len(cells) < width:
            if self._is_end_of_fence(cells):
                return False
            cells += [""] * (width - len(cells))  # some writers leave out empty cells at the end
            self.short.add(line)
        elif len(cells) > width and "".join(cells[width:]).strip():
            self.spilled.add(line)
            if self.ends_with_text:
                while not cells[-1].strip():
                    cells.pop()
                cells[width - 1 :] = [header.separator.join(cells[width - 1 :])]
        if not header.line:
            return True
        if width > 1 and cells[0].strip() == header.names[0] and headers.header_names(cells) == header.names:
            self.repeats.add(line)
            return every_row
        is_rule = line == header.line + 1 and all(map(_RULE.fullmatch, cells))
        # Only a Markdown table surely has a rule under its header.
        return not is_rule or (every_row and header.separator != "|")

    def _wrong_width(self, line: int, cells: Sequence[str]) -> InputError:
        mark = "a tab" if self.header.separator == "\t" else repr(self.header.separator)
        others = f"the header on line {self.header.line} has" if self.header.line else "most have"
        return InputError(
            f"{self.file}:{line}: the row has {len(cells)} cells, and {others} {len(self.columns)}. "
            f"Put quotation marks around a cell that holds {mark}, or set data.separator."
        )

    def _report(self) -> None:
        headers.warn_of_repeats(self.file, self.repeats, self.request.every_row)
        if self.short:
            warn(
                f"{self.file}:{self.short.first_line}: {self.short.count} rows lack the last cells. "
                "Check that no separator in a text hides that in others."
            )
        if self.spilled:
            found = (
                f"{self.file}:{self.spilled.first_line}: {self.spilled.count} rows have cells in columns without a name"
            )
            if self.ends_with_text:
                warn(
                    f"{found}, which are joined to {self.columns[-1]}. If they are no part of it, give them a heading."
                )
            else:  # a text may have pushed a piece of itself into the column of the labels
                refuse_or_warn(
                    f"{found}. If a text holds the separator, put quotation marks around it; else give them a heading."
                )
        if self.spanning:
            inform(
                f"{self.file}: {self.spanning.count} rows have a quoted cell that spans lines; "
                f"the first is line {self.spanning.first_line}."
            )
