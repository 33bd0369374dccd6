"""Reads JSON Lines, which has one object a line, and JSON arrays of objects."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from train_entry.data.tables.rows import Row, find_columns
from train_entry.data.text import MAX_ROW_CHARACTERS, row_too_long
from train_entry.errors import InputError, quoted

_NOT_SPACE = re.compile(r"[^\s\ufeff\x1a]")
_BETWEEN_OBJECTS = re.compile(r",\s*+(?=\{)")


def read_json_lines(file: str, lines: Iterable[str], wanted: Sequence[str]) -> Iterator[Row]:
    """Yields a row for each line that is not blank. Every object must have the `wanted` fields."""
    return _rows(file, _line_objects(file, lines), wanted)


def read_json_array(file: str, pieces: Iterator[str], wanted: Sequence[str]) -> Iterator[Row]:
    """Yields a row for each object of an array whose text comes in pieces. Its line is where the object starts."""
    scanner = _Scanner(file, pieces)
    while scanner.peek():  # files that were joined end to end hold several arrays
        yield from _rows(file, _items(scanner), wanted)


def read_message_lists(file: str, pieces: Iterator[str], wanted: Sequence[str]) -> Iterator[Row]:
    """Yields a row with the cell `messages` for each array, where arrays follow each other or lie in an outer one."""
    return _rows(file, ((line, {"messages": value}) for line, value in _arrays(_Scanner(file, pieces))), wanted)


def first_item(file: str, pieces: Iterator[str]) -> Any:
    """Returns the first value in an array, or in nested arrays, that is no array itself, or None."""
    scanner = _Scanner(file, pieces)
    while scanner.skip("["):
        pass
    return None if scanner.peek() in ("]", "") else scanner.value()


def _rows(file: str, objects: Iterator[tuple[int, Any]], wanted: Sequence[str]) -> Iterator[Row]:
    keys: list[str] | None = None
    names: dict[str, str] = {}
    for line, cells in objects:
        if type(cells) is not dict:
            raise InputError(f"{file}:{line}: expected a JSON object, found {quoted(cells)}. Write one object a row.")
        if list(cells) != keys:
            keys = list(cells)
            names = find_columns(wanted, keys, f"{file}:{line}")
        yield Row(file, line, cells, names)


def _line_objects(file: str, lines: Iterable[str]) -> Iterator[tuple[int, Any]]:
    for number, line in enumerate(lines, start=1):
        if text := line.strip():
            try:
                value, end = _DECODER.raw_decode(text)
                if end < len(text):
                    raise json.JSONDecodeError("Extra data", text, end)
                if "\\u" in text:
                    _check_surrogates(text, value)
            except json.JSONDecodeError as error:
                column = error.colno + line.index(text[0])
                raise InputError(
                    f"{file}:{number}: not JSON ({error.msg}, column {column}). "
                    "Write one whole object a line, or one array of objects."
                ) from None
            except (ValueError, RecursionError) as error:
                raise _refusal(f"{file}:{number}", error) from None
            yield number, value


class _Scanner:
    """A position in JSON text, of which only the current value is held."""

    def __init__(self, file: str, pieces: Iterator[str]) -> None:
        self.file, self.pieces = file, filter(None, pieces)
        self.text, self.position, self.line = "", 0, 1

    def peek(self) -> str:
        """Moves to the next character that is not a space and returns it, or "" at the end of the file."""
        while not (found := _NOT_SPACE.search(self.text, self.position)):
            self.move_to(len(self.text))
            if not self._read_more():
                return ""
        self.move_to(found.start())
        return found[0]

    def skip(self, mark: str) -> bool:
        """Moves past `mark` if it comes next, and returns whether it did."""
        is_next = self.peek() == mark
        self.position += is_next
        return is_next

    def skip_to_next_object(self) -> bool:
        """Moves past a comma that an object follows in the text at hand, which is the usual case and is quick."""
        if found := _BETWEEN_OBJECTS.match(self.text, self.position):
            self.move_to(found.end())
        return found is not None

    def value(self) -> Any:
        """Returns the value that starts here, and moves past it."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self.text, self.position)
                _check_surrogates(self.text[self.position : end], value)
                break
            except json.JSONDecodeError as error:
                # A value that a piece cuts off fails at the end of the text, or at the start of its last string.
                is_cut = error.msg.startswith("Unterminated") or error.pos > len(self.text) - 16
                if is_cut and len(self.text) - self.position > MAX_ROW_CHARACTERS:
                    raise row_too_long(self.file, self.line) from None
                if not (is_cut and self._read_more()):
                    self.move_to(error.pos)
                    raise self.error(error.msg) from None
            except (ValueError, RecursionError) as error:
                raise _refusal(f"{self.file}:{self.line}", error) from None
        if end - self.position > MAX_ROW_CHARACTERS:
            raise row_too_long(self.file, self.line)
        self.move_to(end)
        return value

    def move_to(self, position: int) -> None:
        """Moves forward, counting the lines."""
        self.line += self.text.count("\n", self.position, position)
        self.position = position

    def error(self, problem: str) -> InputError:
        """Returns the error for bad syntax here."""
        return InputError(f"{self.file}:{self.line}: not JSON ({problem}). Write one whole array of objects.")

    def _read_more(self) -> bool:
        if piece := next(self.pieces, ""):
            self.text, self.position = self.text[self.position :] + piece, 0
        return bool(piece)


def _items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    """Yields the values of the array that comes next, each with the line where it starts."""
    if not scanner.skip("["):
        raise scanner.error("text outside the array")
    while not scanner.skip("]"):
        yield scanner.line, scanner.value()
        while scanner.skip_to_next_object():
            yield scanner.line, scanner.value()
        if not scanner.skip(",") and scanner.peek() != "]":
            raise scanner.error("expected a comma or ]" if scanner.peek() else "the array is not closed")


def _arrays(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    while scanner.peek():
        line, messages = scanner.line, []
        for item_line, item in _items(scanner):
            if isinstance(item, list):
                yield item_line, item
            else:
                messages.append(item)
        if messages:
            yield line, messages


def _check_surrogates(text: str, value: Any) -> None:
    if "\\ud" in text or "\\uD" in text:  # encoding fails on a surrogate that has no partner
        json.dumps(value, ensure_ascii=False).encode()


def _refusal(place: str, error: Exception) -> InputError:
    if isinstance(error, UnicodeEncodeError):
        return InputError(f"{place}: an escape such as \\ud83d is only half of a character. Mend or remove it.")
    if isinstance(error, RecursionError):
        return InputError(f"{place}: the JSON is nested too deeply.")
    return InputError(f"{place}: {error}")


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("an object has the same key twice. Keep one.")
    return cells


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)
