"""Reads JSON Lines, which has one object a line."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from train_entry.data.rows import Row, find_columns
from train_entry.errors import InputError, quoted


def read_json_lines(file: str, lines: Iterable[str], wanted: Sequence[str]) -> Iterator[Row]:
    """Yields a row for each line that is not blank. Every object must have the `wanted` fields."""
    keys: list[str] | None = None
    names: dict[str, str] = {}
    for number, line in enumerate(lines, start=1):
        if line.strip():
            cells = _parse_object(line, f"{file}:{number}")
            if list(cells) != keys:
                keys = list(cells)
                names = find_columns(wanted, keys, f"{file}:{number}")
            yield Row(file, number, cells, names)


def _parse_object(line: str, place: str) -> dict[str, Any]:
    try:
        value = _DECODER.decode(line)
        if "\\ud" in line or "\\uD" in line:  # encoding fails on a surrogate that has no partner
            json.dumps(value, ensure_ascii=False).encode()
    except json.JSONDecodeError as error:
        raise InputError(
            f"{place}: not JSON ({error.msg}, column {error.colno}). Write one whole object a line."
        ) from None
    except UnicodeEncodeError:
        raise InputError(
            f"{place}: an escape such as \\ud83d is only half of a character. Mend or remove it."
        ) from None
    except RecursionError:
        raise InputError(f"{place}: the JSON is nested too deeply.") from None
    except ValueError as error:
        raise InputError(f"{place}: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{place}: expected a JSON object, found {quoted(value)}. Write one object a line.")
    return value


def _without_duplicates(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    cells = dict(pairs)
    if len(cells) < len(pairs):
        raise ValueError("an object has the same key twice. Keep one.")
    return cells


_DECODER = json.JSONDecoder(object_pairs_hook=_without_duplicates)
