"""Names the columns of a text table or a sheet, by its header or by their numbers."""

from collections.abc import Sequence
from dataclasses import dataclass

from train_entry.data.reading import warn
from train_entry.data.tables.rows import Request, Tally, find_columns, normalized_name
from train_entry.errors import InputError, quoted

HEADER_WITHIN = 50
"""How many lines with text are searched for the header."""
REPEATS_HEADER = "It repeats the header."


@dataclass(frozen=True)
class Header:
    """A line that may hold the headings of a text table or a sheet."""

    line: int
    """Its number, or 0 if the table has no header."""
    names: list[str]
    has_title: bool
    """Whether a line with text comes before it."""

    def rank(self, wanted: Sequence[str]) -> tuple[int, bool, int]:
        """Returns a key that is largest for the real header: the first line with the most of the wanted columns."""
        sought = set(map(normalized_name, wanted))
        found = len(sought & set(map(normalized_name, self.names)))
        # A lone name may be a title, unless it is all that is wanted and comes first.
        return found, len(self.names) > 1 or (found == len(sought) and not self.has_title), -self.line

    def wanted_columns(self, file: str, request: Request) -> dict[str, str]:
        """Returns the file's name for each wanted column, and warns of a title above the header."""
        missing = [column for column in request.columns if column not in self.names]
        if missing and not self.line:
            raise InputError(
                f"{file}:1: there is no column {quoted(missing[0])}. With data.header: false, give each column by its "
                f'number, as in data.text: "0". This file has the columns "0" to "{len(self.names) - 1}".'
            )
        advice = ' If the file has no header, set data.header: false and give the columns by number, from "0".'
        names = find_columns(request.columns, self.names, f"{file}:{self.line}", advice)
        if self.has_title:
            warn(f"{file}: line {self.line} is taken for the header, and what is above it for a title.")
        return names

    def distinct_names(self) -> list[str]:
        """Returns the headings with a number added to each empty or repeated one, so that no cell is lost."""
        seen: dict[str, None] = {}
        for position, name in enumerate(self.names, start=1):
            free = name
            while not free or free in seen:
                free = f"{free or 'column'}_{position}"
            seen[free] = None
        return list(seen)


def header_names(cells: Sequence[object]) -> list[str]:
    """Returns a line's cells as headings: stripped, and without the empty ones at the end."""
    names = [str(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def numbered(width: int) -> list[str]:
    """Returns the names of the columns of a table that has no header."""
    return [str(number) for number in range(width)]


def warn_of_repeats(repeats: Tally, kept: bool) -> None:
    """Reports the rows that repeat the header, if there are any."""
    if repeats.count:
        more = f" So do {repeats.count - 1} later lines." if repeats.count > 1 else ""
        outcome = "kept as a row" if kept else "left out"
        warn(f"{repeats.file}:{repeats.line} repeats the header, and is {outcome}.{more}")
