"""Names the columns of a text table or a sheet, by its header or by their numbers."""

from collections.abc import Sequence

from train_entry.data.reading import warn
from train_entry.data.tables.rows import Request, Tally, find_columns, normalized_name
from train_entry.errors import InputError, quoted

HEADER_WITHIN = 50
"""How many lines with text are searched for the header."""


def header_names(cells: Sequence[object]) -> list[str]:
    """Returns a line's cells as headings: stripped, and without the empty ones at the end."""
    names = [str(cell).strip() for cell in cells]
    while names and not names[-1]:
        names.pop()
    return names


def header_rank(names: Sequence[str], wanted: Sequence[str], line: int, first_line: int) -> tuple[int, bool, int]:
    """Returns a key that is largest for the header: the first line with the most of the wanted columns."""
    sought = set(map(normalized_name, wanted))
    found = len(sought & set(map(normalized_name, names)))
    # A lone name may be a title, unless it is all that is wanted and comes first.
    return found, len(names) > 1 or (found == len(sought) and line == first_line), -line


def numbered(width: int) -> list[str]:
    """Returns the names of the columns of a table that has no header."""
    return [str(number) for number in range(width)]


def wanted_columns(request: Request, names: Sequence[str], place: str) -> dict[str, str]:
    """Returns the file's name for each wanted column. The message about a missing one names `data.header`."""
    if request.header:
        advice = ' If the file has no header, set data.header: false and give the columns by number, from "0".'
        return find_columns(request.columns, names, place, advice)
    for column in request.columns:
        if column not in names:
            raise InputError(
                f"{place}: there is no column {quoted(column)}. With data.header: false, give each column by its "
                f'number, as in data.text: "0". This file has the columns "0" to "{len(names) - 1}".'
            )
    return {column: column for column in request.columns}


def distinct(names: Sequence[str]) -> list[str]:
    """Returns the headings with a number added to each empty or repeated one, so that no cell is lost."""
    seen: dict[str, None] = {}
    for position, name in enumerate(names, start=1):
        free = name
        while not free or free in seen:
            free = f"{free or 'column'}_{position}"
        seen[free] = None
    return list(seen)


def warn_of_title(file: object, line: int) -> None:
    """Reports that the header is not the first line with text."""
    warn(f"{file}: line {line} is taken for the header, and what is above it for a title.")


def warn_of_repeats(file: object, repeats: Tally, kept: bool) -> None:
    """Reports the rows that repeat the header, if there are any."""
    if repeats:
        more = f" So do {repeats.count - 1} later lines." if repeats.count > 1 else ""
        warn(f"{file}:{repeats.first_line} repeats the header, and is {'kept as a row' if kept else 'left out'}.{more}")
