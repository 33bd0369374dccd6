"""Writes CSV in which a user's text stays text when a spreadsheet opens it."""

import csv
import io
import json
import re
from collections.abc import Iterable
from typing import Any

_FORMULA = re.compile(r"\s*[=+\-@]|[\t\r]")
_NUMBER = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?")


def csv_text(rows: Iterable[Iterable[Any]], separator: str = ",") -> str:
    """Returns the rows' lines. A list or a map becomes JSON, and a text that could be a formula gets a leading `'`."""
    table = io.StringIO()
    csv.writer(table, delimiter=separator).writerows(map(_cell, row) for row in rows)
    return table.getvalue()


def _cell(value: Any) -> Any:
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False)
    is_formula = isinstance(value, str) and _FORMULA.match(value) and not _NUMBER.fullmatch(value)
    return f"'{value}" if is_formula else value
