"""Decides which `.pose` file belongs to which text: by the name in a table's row, or by the order of the files."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

from train_entry.errors import InputError, quoted
from train_entry.storage import Location


class FilesByName:
    """The files that `pattern` matches, for a table whose rows name them."""

    def __init__(self, pattern: Location, files: Sequence[Location]) -> None:
        self._pattern = pattern
        self._files: dict[str, list[Location]] = defaultdict(list)
        for file in files:
            self._files[_parts_from_last(file.url)[0]].append(file)

    def find(self, name: Any, location: str) -> Location:
        """Returns the file of that name, with or without `.pose`. Folders count only among files of one name.

        So a table stays right when its files are moved or uploaded.
        """
        if type(name) not in (str, int):
            raise InputError(f"{location}: the pose must be the name of a .pose file, not {quoted(name)}.")
        parts = _parts_from_last(str(name).strip().replace("\\", "/"))
        found = self._files.get(parts[0], [])
        for depth in range(2, len(parts) + 1):
            if len(found) > 1:
                found = [file for file in found if _parts_from_last(file.url)[:depth] == parts[:depth]]
        if not found:
            raise InputError(f"{location}: {self._pattern} matches no file {quoted(name)}.")
        if len(found) > 1:
            raise InputError(f"{location}: {quoted(name)} could be {found[0]} or {found[1]}. Write its folder too.")
        return found[0]


def in_line_order(pattern: Location, files: list[Location], text_files: Sequence[Location]) -> list[Location]:
    """Returns the sorted `files` in the order of the lines of text. Raises `InputError` if two orders are likely."""
    if [_stem(file) for file in files] == [_stem(file) for file in text_files]:
        return files
    by_number = sorted(files, key=_with_numbers)
    if by_number == files or _are_counted(by_number):
        return by_number
    first, second = next((a, b) for a, b in zip(files, by_number, strict=True) if a != b)
    raise InputError(
        f"{pattern}: {first.name} comes before {second.name} as text and after it as a number, so it is unclear which "
        "line each belongs to. Pad the numbers with zeros, or make `text` a table that names each file under `pose`."
    )


def _are_counted(files: list[Location]) -> bool:
    """Returns whether the paths differ in only one number, which counts up from 0 or 1 without a gap."""
    differing = [column for column in zip(*map(_with_numbers, files), strict=False) if len(set(column)) > 1]
    return differing in ([tuple(range(len(files)))], [tuple(range(1, len(files) + 1))])


def _with_numbers(file: Location) -> list[Any]:
    return [int(part) if index % 2 else part for index, part in enumerate(re.split(r"([0-9]+)", file.url))]


def _stem(file: Location) -> str:
    return posixpath.splitext(file.name)[0]


def _parts_from_last(path: str) -> list[str]:
    # macOS may store a name's accents apart from their letters.
    return re.sub(r"(?i)\.pose$", "", unicodedata.normalize("NFC", path)).split("/")[::-1]
