"""Refuses a spreadsheet's row of totals, which is not an example."""

import math
import re
from collections.abc import Iterable, Iterator, Sequence

from train_entry.data.reading import refuse_or_warn
from train_entry.data.tables.rows import Row

_TOTAL = r"((grand|sub)[ -]?)?totals?"
_SUMMARY = re.compile(
    rf"({_TOTAL}|sum|average|avg|mean|overall|(gesamt)?summe|gesamt|somme|suma|totaal|totale)\W*", re.I
)
_LAST_ROW = re.compile(rf"{_TOTAL}\W*", re.I)
_FEWEST_ROWS_ABOVE = 5
_ROUNDING = 0.005
_MOST_LABELS = 1000


def checked_for_totals(rows: Iterable[Row], label: str) -> Iterator[Row]:
    """Yields the rows of a table of classes. It refuses a "Total" whose `label` is new, and empty or a count."""
    seen: set[str] = set()
    for row in rows:
        if row.is_labelled and len(seen) < _MOST_LABELS and (value := str(row[label]).strip()) not in seen:
            if len(seen) > 1 and (value.isdecimal() or not value) and _is_named_total(row):
                _refuse(row)
            seen.add(value)
        yield row


class Totals:
    """Adds up the numbers of a table's rows, and refuses a row that is their sum or their mean."""

    _last: tuple[Row, Sequence[float]] | None
    _sums: list[float]
    """Each column's sum over the `_rows` rows above the last. `_largest` is the greatest magnitude in them."""
    _rows: int
    _largest: float

    def __init__(self, texts: Sequence[str]) -> None:
        """`texts` names the columns of the inputs that are text."""
        self._texts = texts
        self._start_file()

    def add(self, row: Row, numbers: Sequence[float]) -> None:
        """Takes the next row, with the numbers in its target columns."""
        if self._last and self._last[0].file != row.file:
            self.end_file()
        if self._last:
            above = self._last[1]
            self._sums = [a + b for a, b in zip(self._sums, above, strict=True)] if self._rows else list(above)
            self._largest, self._rows = max(self._largest, *map(abs, above)), self._rows + 1
        self._last = row, numbers
        if self._rows > 1 and self._is_sum(numbers) and self._has_summary_name(row):
            _refuse(row)
            self._start_file()

    def end_file(self) -> None:
        """Checks the last row, where a total may have any name, or count only the rows that a filter shows."""
        if self._last and self._rows:
            row, numbers = self._last
            has_no_text = bool(self._texts) and not any(str(row[column]).strip() for column in self._texts)
            stands_out = self._rows >= _FEWEST_ROWS_ABOVE and max(map(abs, numbers)) > 2 * self._largest
            is_total = _is_named_total(row) or ((has_no_text or stands_out) and self._is_sum(numbers))
            if is_total or (self._matches(numbers, self._rows) and self._has_summary_name(row)):
                _refuse(row)
        self._start_file()

    def _start_file(self) -> None:
        self._last, self._sums, self._largest, self._rows = None, [], 0.0, 0

    def _matches(self, numbers: Sequence[float], divisor: int) -> bool:
        pairs = zip(numbers, self._sums, strict=True)
        return all(
            math.isclose(number, total / divisor, rel_tol=_ROUNDING, abs_tol=_ROUNDING) for number, total in pairs
        )

    def _is_sum(self, numbers: Sequence[float]) -> bool:
        return max(map(abs, numbers)) > self._largest and self._matches(numbers, 1)

    def _has_summary_name(self, row: Row) -> bool:
        """Returns whether the row's first cell or one of its texts is a word such as "Sum" or "Average"."""
        return _is_named_total(row, _SUMMARY) or any(_SUMMARY.fullmatch(str(row[text]).strip()) for text in self._texts)


def _is_named_total(row: Row, pattern: re.Pattern[str] = _LAST_ROW) -> bool:
    """Returns whether the row's first filled cell is a word such as "Total"."""
    for cell in row.cells.values():
        if cell is not None and (text := str(cell).strip()):
            return pattern.fullmatch(text) is not None
    return False


def _refuse(row: Row) -> None:
    refuse_or_warn(f"{row.file}:{row.line}: this row is a total of those above it, and no example. Remove it.")
