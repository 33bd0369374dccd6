"""Reads a sheet of an Excel workbook (.xlsx) as a table."""

import contextlib
import functools
import itertools
import os
import warnings
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from train_entry.data.compression import check_unpacked_size
from train_entry.data.reading import inform, leave_out, refuse_or_warn, watch_for_changes
from train_entry.data.tables.headers import (
    HEADER_WITHIN,
    REPEATS_HEADER,
    Header,
    header_names,
    numbered,
    warn_of_repeats,
)
from train_entry.data.tables.rows import Request, Row, TableLayout, Tally, as_json_value
from train_entry.data.text import MAX_ROW_CHARACTERS, row_too_long
from train_entry.errors import InputError, PodtrainError, first_line, listed, quoted, suggestion
from train_entry.storage import Location

_EXCEL_ROWS = 1_048_576
_SMALLEST_ZIP = 100
_ERROR_VALUES = ("#NULL!", "#DIV/0!", "#VALUE!", "#REF!", "#NAME?", "#NUM!", "#N/A")


@dataclass(frozen=True)
class _SheetHeader(Header):
    sheet: Any


def read_workbook(file: Location, request: Request) -> Iterator[Row]:
    """Streams the rows of the sheet that has the wanted columns. Numbers stay numbers, and an empty cell is ""."""
    name = str(file)
    with _opened(file) as book:
        sheets = _sheets(file, book, request.layout.sheet)
        header = _find_header(file, sheets, request)
        columns, names = header.distinct_names(), header.wanted_columns(name, request)
        if len(sheets) > 1:
            inform(f"{file}: the sheet {quoted(header.sheet.title)} is read. To read another, set data.sheet.")
        repeats, unnamed, empty_inputs, previous = Tally(), Tally(), Tally(), header.line
        for line, cells in _filled_rows(file, header.sheet):
            if line <= header.line:
                continue
            if request.every_row:
                for empty in range(previous + 1, line):
                    yield Row(name, empty, dict.fromkeys(columns, ""), names)
            previous = line
            if header.line and len(columns) > 1 and header_names(cells) == header.names:
                repeats.add(name, line)
                if not request.every_row:
                    leave_out(name, line, REPEATS_HEADER)
                    continue
            if len(cells) > len(columns):
                unnamed.add(name, line)
            row = Row(name, line, dict(zip(columns, cells + [""] * len(columns), strict=False)), names)
            if failed := next((column for column in request.columns if row[column] in _ERROR_VALUES), None):
                raise row.error(f"{failed} holds the error {row[failed]}. Mend the formula, or remove the row.")
            if not request.every_row and any(row[column] == "" for column in request.inputs):
                empty_inputs.add(name, line)
            yield row
    if empty_inputs.count:
        _check_formulas(file, header, [columns.index(names[each]) for each in request.inputs])
    empty_inputs.warn("have an empty input.")
    warn_of_repeats(repeats, request.every_row)
    unnamed.warn("have cells in columns without a name, left out here.")


def sheet_headings(file: Location, layout: TableLayout) -> list[list[str]]:
    """Returns each of the first rows of each sheet as a list of headings."""
    with _opened(file) as book:
        sheets = _sheets(file, book, layout.sheet)
        return [header.names for sheet in sheets for header in _possible_headers(file, sheet, layout)]


def _check_formulas(file: Location, header: _SheetHeader, positions: list[int]) -> None:
    """Refuses a formula with no saved value in these columns. Only a second reading tells it from an empty cell."""
    with _opened(file) as saved, _opened(file, keeps_formulas=True) as written:
        sheets = saved[header.sheet.title], written[header.sheet.title]
        for sheet in sheets:
            sheet.reset_dimensions()
        rows = [sheet.iter_rows(min_row=header.line + 1, max_col=max(positions) + 1) for sheet in sheets]
        for line, (values, formulas) in enumerate(zip(*rows, strict=True), start=header.line + 1):
            # A saved empty text has the type "str".
            if any(
                formulas[at].data_type == "f" and values[at].value is None and values[at].data_type == "n"
                for at in positions
            ):
                refuse_or_warn(
                    f"{file}:{line}: an input is a formula, and no value was saved with it. "
                    "Open the workbook in a spreadsheet program, and save it again."
                )
                return


@contextlib.contextmanager
def _opened(file: Location, keeps_formulas: bool = False) -> Iterator[Any]:
    import openpyxl

    with watch_for_changes(file), file.open() as raw:
        try:
            size = raw.seek(0, os.SEEK_END)
            if size < _SMALLEST_ZIP:  # zipfile would seek before the start, which looks like a failing store
                raise EOFError("it is cut short")
            with zipfile.ZipFile(raw) as archive:
                # zipfile never unpacks more than a member declares.
                check_unpacked_size(file, sum(member.file_size for member in archive.infolist()), size)
                if "xl/workbook.xml" not in archive.namelist():
                    raise InputError(f"{file} is a zip archive, and no Excel workbook. Unpack it, or save it as .xlsx.")
            with warnings.catch_warnings(action="ignore"):  # they are about styles and drawings
                book = openpyxl.load_workbook(raw, read_only=True, data_only=not keeps_formulas, keep_links=False)
            with contextlib.closing(book):
                yield book
        except (PodtrainError, MemoryError):
            raise
        except Exception as error:  # openpyxl passes on whatever its zip, XML and number parsers raise
            raise InputError(
                f"{file} is not a whole Excel workbook ({first_line(error)}). Save it again as .xlsx, or as CSV."
            ) from None


def _sheets(file: Location, book: Any, name: str | None) -> list[Any]:
    if name is None:
        return [sheet for sheet in book.worksheets if sheet.sheet_state == "visible"]
    if found := [sheet for sheet in book.worksheets if sheet.title.strip().casefold() == name.strip().casefold()]:
        return found[:1]
    raise InputError(f"{file} has no sheet {quoted(name)} (data.sheet). {suggestion(name, book.sheetnames)}")


def _filled_rows(file: Location, sheet: Any) -> Iterator[tuple[int, list[Any]]]:
    """Yields the number and the cells of each row that is not empty, up to its last filled cell."""
    from openpyxl.utils.escape import unescape

    sheet.reset_dimensions()  # some writers state a wrong size, which would cut the sheet
    for line, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        if line > _EXCEL_ROWS:
            raise InputError(f"{file}: the sheet is over Excel's limit of {_EXCEL_ROWS:,} rows. Save it as CSV.")
        cells: list[Any] = []
        size = 0
        for value in values:
            if isinstance(value, str):
                size += len(value)
                if size > MAX_ROW_CHARACTERS:
                    raise row_too_long(file, line)
                cells.append((unescape(value) if "_x00" in value else value).replace("\r\n", "\n"))
            else:
                cells.append("" if value is None else as_json_value(value))
        while cells and not str(cells[-1]).strip():
            cells.pop()
        if cells:
            yield line, cells


def _possible_headers(file: Location, sheet: Any, layout: TableLayout) -> list[_SheetHeader]:
    rows = list(itertools.islice(_filled_rows(file, sheet), HEADER_WITHIN))
    if rows and not layout.header:
        return [_SheetHeader(0, numbered(max(len(cells) for _, cells in rows)), has_title=False, sheet=sheet)]
    return [_SheetHeader(line, header_names(cells), line != rows[0][0], sheet) for line, cells in rows]


def _find_header(file: Location, sheets: list[Any], request: Request) -> _SheetHeader:
    """Returns the header of the one sheet that has the wanted columns, or else the header that has most of them."""
    rank = functools.partial(Header.rank, wanted=request.columns)
    possible = (_possible_headers(file, sheet, request.layout) for sheet in sheets)
    by_sheet = [max(headers, key=rank) for headers in possible if headers]
    if not by_sheet:
        raise InputError(f"{file} is empty.")
    complete = [header.sheet.title for header in by_sheet if rank(header)[0] == len(set(request.columns))]
    if len(complete) > 1:
        raise InputError(f"{file}: the sheets {listed(map(quoted, complete))} all have the columns. Set data.sheet.")
    return max(by_sheet, key=rank)
